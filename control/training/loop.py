"""The training loop. Every agent, imitator and baseline is trained by it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from ...data.system.budget import stop_requested
from ...data.system.progress import Progress
from ..learners.learner import Learner
from ..replay.replay import Replay
from .collector import Collector
from .schedule import EvalSchedule

_REPORTS = 200


@dataclass
class Best:
    """The one rule for which policy is kept. `score` is the best evaluation so far, so it never falls."""

    steps: int | None = None
    score: float | None = None
    training_return: float | None = None

    def admits(self, returns: Sequence[float], training_return: float | None) -> bool:
        if not returns:
            # With no time to evaluate, the training return is the best evidence that there is.
            return training_return is not None and (
                self.training_return is None or training_return >= self.training_return
            )
        mean, error = fmean(returns), pstdev(returns) / math.sqrt(len(returns))
        self.score = mean if self.score is None else max(self.score, mean)
        # Where so few episodes cannot tell two policies apart, the one that has learned longer is the better bet.
        return mean + error >= self.score


class Trainer(ABC):
    """A subclass says how a policy is scored and where it is kept."""

    def __init__(self, collector: Collector, replay: Replay, learner: Learner, schedule: EvalSchedule) -> None:
        self.collector, self.replay, self.learner, self.schedule = collector, replay, learner, schedule
        self.best, self._reports, self._status = Best(), 0, ""

    def run(self, title: str) -> None:
        collector, replay, learner, schedule = self.collector, self.replay, self.learner, self.schedule
        with Progress(title) as progress:
            while not (schedule.finished or stop_requested()):
                self.refresh()
                inputs, due = replay.begin(collector.reset()), False
                while not due:
                    self._report(progress)
                    sampled = learner.sample(replay, collector.owed)
                    collector.send(learner.act(inputs))  # The envs step ...
                    learner.update(sampled)  # ... while the learner learns.
                    inputs, due = replay.add(collector.receive()), schedule.due()
                collector.rest()
                self.check_finite()
                if self.best.admits(self.evaluate(), self.training_return()):
                    self.keep()
                    self.best.steps, self.best.training_return = collector.steps, self.training_return()
                schedule.advance()
                self.checkpoint()
            progress.update(schedule.used() if stop_requested() else 1.0, f"{collector.steps:,} steps{self.status()}")

    def _report(self, progress: Progress) -> None:
        """Cheap enough for every step."""
        used = self.schedule.used()
        if used * _REPORTS >= self._reports:
            self._reports = int(used * _REPORTS) + 1
            self.learner.set_progress(used)
            self.check_finite()
            self.log()
            self._status = self.status()
        if self.schedule.checkpoints.due():
            self.checkpoint()
        progress.update(used, f"{self.collector.steps:,} steps{self._status}")

    def check_finite(self) -> None:
        if not self.learner.is_finite():
            raise FloatingPointError

    @abstractmethod
    def evaluate(self) -> Sequence[float]:
        """The present policy's return in each episode, or nothing if there was no time for them all."""

    @abstractmethod
    def keep(self) -> None:
        """The present policy is the one to end with, so far."""

    @abstractmethod
    def status(self) -> str:
        """What the progress bar shows after the steps."""

    def training_return(self) -> float | None:
        return None

    def log(self) -> None:  # noqa: B027
        """Called at even shares of the budget."""

    def refresh(self) -> None:  # noqa: B027
        """Called while no episode is in progress."""

    def checkpoint(self) -> None:  # noqa: B027
        """Called between steps, and after each evaluation."""
