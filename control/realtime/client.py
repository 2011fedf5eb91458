"""The learner's end of real time: it publishes weights to the actor, and follows the steps that were taken."""

import atexit
import pickle
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...data.envs.pool import START_SECONDS, forwarded
from ...data.envs.process import Child
from ...data.envs.worker import Reply
from ...data.errors import LatentpilotError
from ...data.schema import Observation
from ...data.system.budget import stop_requested
from ..agent.agent import Interface
from ..learners.learner import Decisions, Learner
from ..training.collector import PoolCollector, stack
from .actor import PolicyUpdate, Report, drive

_BEHIND_SECONDS = 0.5
_WATCH_SECONDS = 0.02


class ActorClient(PoolCollector):
    """Takes over from `collector`. Its steps have already happened, so the learner's own decisions are not used."""

    def __init__(
        self, collector: PoolCollector, interface: Interface, learner: Learner, noise: float, seed: int
    ) -> None:
        super().__init__(collector.pool, seed)
        self.load_state_dict(collector.state_dict())
        self._learner = learner
        with self.pool.guest_pipe() as env:
            # Ctrl-Z must suspend the actor with the command, so that the env is stopped.
            self._process = Child(drive, env, interface, noise, group="shared")
            self._pipe = self._process.pipe
            atexit.register(self.close)
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._timeout: float | None = None
        # Whether the steps that are being read are well behind those that are being taken.
        self._driving = self._behind = False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """Ctrl-C stops the env at once, even in the middle of a checkpoint."""
        while not self._closed.wait(_WATCH_SECONDS):
            if stop_requested():
                self._tell("let go")
                return

    def _tell(self, message: object) -> None:
        # An actor that has died is noticed at the next read.
        with self._sending, suppress(OSError):
            # Plain pickle copies tensors, where that of multiprocessing would share them.
            self._pipe.send_bytes(pickle.dumps(message))

    @property
    def owed(self) -> int:
        """The env will not wait, so a learner that cannot keep up leaves updates out."""
        return 0 if self._behind else 1

    def use_encoder(self, path: Path) -> None:
        self._encoder = path

    def reset(self) -> Observation:
        self._publish()
        self.resets += 1
        self._tell((self._encoder, self._seed + self.resets))
        self._driving, self._timeout = True, max(START_SECONDS, self.pool.recipe.timeout)
        return stack([self._wait()[0][0].view])

    def send(self, decisions: Decisions) -> None:
        if not self._behind:
            self._publish()

    def _publish(self) -> None:
        if not (policy := self._learner.policy()).is_finite():
            raise FloatingPointError
        self._tell(PolicyUpdate(policy, self._learner.random_share))

    def _wait(self) -> tuple[list[Reply], Decisions]:
        report = self._read()
        assert report
        self._behind = time.monotonic() - report.time > _BEHIND_SECONDS
        return [report.reply], Decisions(np.empty(0), np.array([report.random]))

    def rest(self) -> None:
        """Steps that were not yet read are only counted."""
        if self._driving:
            self._tell("pause")
            while self._read():
                pass
        self._driving = self._behind = False

    def _read(self) -> Report | None:
        try:
            error, report = self.pool.listen(self._pipe, self._timeout)
        except (EOFError, OSError):
            raise LatentpilotError(f"The process that drives {self.pool.recipe.id} died.") from None
        if error is not None:
            raise forwarded(error)
        self._timeout = None
        if report:
            self.pool.count(report.reply.outcome)
        return report

    def close(self) -> None:
        """The env's own process then sends the neutral action."""
        self._process.kill()
        self._closed.set()
        atexit.unregister(self.close)
        with self._sending:
            self._pipe.close()

    def __enter__(self) -> "ActorClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
