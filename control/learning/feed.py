"""The learner's end of real time: it publishes weights to the driver, and follows the steps that were taken."""

import atexit
import multiprocessing
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...data.envs.pool import START_SECONDS, EnvPool, forwarded, light_children
from ...data.envs.worker import Reply
from ...data.errors import LatentpilotError
from ...data.system.budget import stop_requested
from ..agent.agent import Interface
from ..pool_env import PoolVecEnv
from .driver import Advice, Report, drive

_BEHIND_SECONDS = 0.5
_WATCH_SECONDS = 0.02


class Feed:
    """Stands in for the pool. Its steps have already happened, so `step` does nothing and `receive` only reads."""

    def __init__(self, pool: EnvPool, interface: Interface, encoder: Path, noise: float, seed: int) -> None:
        self._pool, context = pool, multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        with theirs, pool.guest_pipe() as env, light_children():
            self._process = context.Process(target=drive, args=(theirs, env, interface, encoder, noise, seed))
            self._process.start()
            atexit.register(self.close)
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._next: Report | None = None
        self._timeout: float | None = max(START_SECONDS, pool.recipe.timeout)
        self._driving = False
        # Whether the steps that are being read are well behind those that are being taken.
        self.behind = False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """Ctrl-C stops the env at once, even in the middle of a checkpoint."""
        while not self._closed.wait(_WATCH_SECONDS):
            if stop_requested():
                self.send("let go")
                return

    def send(self, message: Advice | str) -> None:
        # A driver that has died is noticed at the next read.
        with self._sending, suppress(OSError):
            # Plain pickle copies tensors, where that of multiprocessing would share them.
            self._pipe.send_bytes(pickle.dumps(message))

    def reset(self, index: int, seed: int, training: bool, with_state: bool = False, with_info: bool = False) -> None:
        self.pause()
        self.send("start")
        self._driving = True

    def step(self, index: int, choice: NDArray[Any]) -> None: ...

    def receive(self, index: int) -> Reply:
        reply, self._next = self.upcoming(), None
        return reply

    def upcoming(self) -> Reply:
        """Wait for the reply that `receive` will give."""
        self._next = self._next or self._read()
        assert self._next
        self.behind = time.monotonic() - self._next.time > _BEHIND_SECONDS
        return self._next.reply

    def pause(self) -> None:
        """Leave the env at rest, and free for others. Steps that were not yet read are only counted."""
        if self._driving:
            self.send("pause")
            while self._read():
                pass
        self._driving, self._next, self.behind = False, None, False

    def _read(self) -> Report | None:
        try:
            error, report = self._pool.listen(self._pipe, self._timeout)
        except (EOFError, OSError):
            raise LatentpilotError(f"The process that drives {self._pool.recipe.id} died.") from None
        if error is not None:
            raise forwarded(error)
        self._timeout = None
        if report:
            self._pool.count(report.reply.outcome)
        return report

    def close(self) -> None:
        """The env's own process then sends the neutral action."""
        self._process.kill()
        self._closed.set()
        self._process.join()
        atexit.unregister(self.close)
        with self._sending:
            self._pipe.close()


@contextmanager
def driven(env: PoolVecEnv, interface: Interface, encoder: Path, noise: float, seed: int) -> Iterator[None]:
    """In real time, let another process take the steps that `env` gives."""
    if not env.pool.recipe.realtime:
        yield
        return
    feed = env.source = Feed(env.pool, interface, encoder, noise, seed + env.resets)
    try:
        yield
    finally:
        feed.close()
        env.source = env.pool
