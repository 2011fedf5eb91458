"""Training an agent on latents, into its folder: the kept policy, refreshes and checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

from ...ae.snapshot import random_state, save_snapshot, set_random_state
from ...data.errors import LatentpilotError
from ...data.system.files import atomic
from ...data.system.progress import say
from ..agent.agent import Agent, Interface
from ..agent.store import CHECKPOINT, MODEL, save_policy
from ..config.settings import Algo
from ..learners.sb3_learner import Sb3Learner
from ..replay.frames import remove_unused
from ..replay.replay import Replay
from .env_trainer import EnvTrainer
from .evaluator import Evaluator
from .loop import Best
from .migration import load_version_1
from .refresh import Refresher

# Hears the number of each evaluation but the last, and the best return so far.
Interim = Callable[[int, float], None]


class AgentTrainer(EnvTrainer):
    def __init__(
        self,
        evaluator: Evaluator,
        replay: Replay,
        learner: Sb3Learner,
        folder: Path,
        interface: Interface,
        refresher: Refresher,
        algo: Algo,
        interim: Interim | None,
    ) -> None:
        super().__init__(evaluator, replay, learner, folder)
        self._folder, self._interface, self.refresher = folder, interface, refresher
        self._algo, self._interim, self._heard = algo, interim, 1
        self._saved_round = refresher.round

    def run(self, title: str) -> None:
        try:
            super().run(title)
        except (LatentpilotError, FloatingPointError, ValueError) as error:
            if isinstance(error, FloatingPointError) or not self.learner.is_finite():
                kept = f"The last good checkpoint and the best agent are in {self._folder}."
                kept = kept if (self._folder / CHECKPOINT).exists() else "Nothing was kept."
                raise LatentpilotError(f"The loss is no longer a number. Try a lower learning rate. {kept}") from error
            if not isinstance(error, LatentpilotError) or self.replay.added == self.replay.recorded:
                raise
            try:
                self.checkpoint()
            except (LatentpilotError, OSError):
                # The first error is the one to report, and the last checkpoint still stands.
                raise error from None
            raise LatentpilotError(
                f"{error}\nThe training so far is in {self._folder}; --resume carries on."
            ) from error

    def player(self) -> Agent:
        return Agent(self._interface, self.refresher.encoders, self.learner.policy())

    def keep(self) -> None:
        save_policy(self._folder, self.learner.policy(), self.collector.steps, self.refresher.round)
        with atomic(self._folder / MODEL) as temporary:
            self.learner.save(temporary)

    def refresh(self) -> None:
        stage = self.schedule.stage
        if self._interim and stage > self._heard and self.best.score is not None:
            self._interim(stage - 1, self.best.score)
        if self.refresher.consider(stage, self.schedule.budget):
            self.checkpoint()
        self._heard = stage
        self.collector.use_encoder(self.refresher.path)

    def checkpoint(self) -> None:
        """One file, with the frames that it names, holds all that resuming needs."""
        self.check_finite()
        # Until an evaluation has chosen a policy, the latest is kept. But keeping one replaces the first round's
        # encoder, which the last checkpoint may still need.
        if self.best.score is self.best.training_return is None and self._saved_round == self.refresher.round:
            self.keep()
            self.best.steps = self.collector.steps
        with self.schedule.checkpoints:
            parts = {name: part.state_dict() for name, part in self._parts().items()}
            whole = {"identity": {"algorithm": self._algo}, "round": self.refresher.round, "best": astuple(self.best)}
            save_snapshot(self._folder / CHECKPOINT, parts | whole | {"logs": self.logs.rows, "random": random_state()})
        self._saved_round = self.refresher.round
        remove_unused(self._folder, self.replay.frames)

    def _parts(self) -> dict[str, Any]:
        """In the order in which they must be loaded."""
        parts = {"learner": self.learner, "replay": self.replay, "refresh": self.refresher}
        return parts | {"env": self.collector, "schedule": self.schedule}

    def resume(self, saved: Mapping[str, Any]) -> None:
        saved = load_version_1(saved, self.replay) if "model" in saved else saved
        for name, part in self._parts().items():
            if name in saved:
                part.load_state_dict(saved[name])
        self.best, self.logs.rows, self._heard = Best(*saved["best"]), saved["logs"], self.schedule.stage
        set_random_state(saved["random"])
        say(f"Resuming after {self.collector.steps:,} env steps.")
