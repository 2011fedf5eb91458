"""Shares a training's budget out between learning and evaluations."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ...data.envs.player import Episode
from ...data.envs.pool import EnvPool
from ...data.system.budget import Budget, Interval, stop_requested
from .collector import Collector

# Shares of a time budget: what one evaluation should cost, and the most that is kept back for the last ones.
_EVALUATION_SHARE = 0.03
_MOST_RESERVED = 0.3
_WRITING_SECONDS = 1.0


class EvalSchedule:
    """Cuts a budget into equal stages, each of which ends with an evaluation. `stage` counts from 1."""

    def __init__(self, budget: Budget, collector: Collector, stages: int, checkpoint_seconds: float = math.inf) -> None:
        self.budget, self.collector, self.stages = budget, collector, stages
        self.checkpoints = Interval(checkpoint_seconds)
        self.stage, self.finished, self.last = 1, False, False
        # Seconds of the budget: those before learning began, and those that the last evaluations will need.
        self.begun, self.reserved = budget.elapsed, 0.0

    def used(self) -> float:
        available = self.budget.seconds - self.reserved - _WRITING_SECONDS - self.begun
        by_time = (self.budget.elapsed - self.begun) / available if available > 0 else 1.0
        return min(1.0, max(by_time, self.collector.steps / self.budget.steps))

    def over(self) -> bool:
        return self.used() >= 1 or self.collector.steps + self.collector.stride > self.budget.steps or stop_requested()

    def due(self) -> bool:
        """Whether to evaluate now. `last` then says whether training ends with that."""
        self.last = self.over()
        return self.last or self.used() >= self.stage / self.stages

    def advance(self) -> None:
        self.finished = self.last and not stop_requested()
        self.stage = min(self.stage + 1, self.stages)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.budget.elapsed, "begun": self.begun, "stage": self.stage, "finished": self.finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The budget may have grown since, and the collector must have its steps back."""
        self.budget.spend(state["seconds"])
        self.begun = state["begun"]
        self.stage = min(state["stage"], math.floor(self.used() * self.stages) + 1, self.stages)
        self.finished = state["finished"] and self.over()


class EvalCost:
    """Estimates what evaluations in an env cost. `later` is how many more the caller will play in the same budget."""

    def __init__(self, schedule: EvalSchedule, pool: EnvPool, most_episodes: int, later: int) -> None:
        self._schedule, self._budget, self._pool = schedule, schedule.budget, pool
        self._most_episodes, self._later, self._longest = most_episodes, later, 0
        self._step_seconds: float | None = None
        # Mean lengths of the latest episodes.
        self._trained, self._evaluated = 0.0, 0.0

    def episodes(self) -> int:
        """Of one evaluation: whole rounds of the pool, as many as a small share of the time allows."""
        rounds = _EVALUATION_SHARE * self._budget.seconds / self._round_seconds()
        return min(self._most_episodes, len(self._pool) * max(1, int(min(rounds, self._most_episodes))))

    def allowed(self) -> Budget:
        left = (self._budget.seconds_left - _WRITING_SECONDS) / (1 + self._later)
        return Budget(seconds=left if self._schedule.last else min(left, 3 * _EVALUATION_SHARE * self._budget.seconds))

    def note_training(self, episodes: Sequence[Episode]) -> None:
        """Keep back the time that the last evaluations will need."""
        self._trained = self._note_lengths(episodes)
        wanted = (1 + self._later) * math.ceil(self.episodes() / len(self._pool)) * self._round_seconds()
        # The first steps are slow, and say little about what an evaluation will cost.
        begun = self._schedule.used() > 0.05
        self._schedule.reserved = min(wanted, _MOST_RESERVED * self._budget.seconds) if begun else 0.0

    def note_evaluation(self, episodes: Sequence[Episode], steps: int, seconds: float) -> None:
        self._evaluated = self._note_lengths(episodes)
        if steps > 10 * len(self._pool):
            self._step_seconds = seconds / steps

    def _note_lengths(self, episodes: Sequence[Episode]) -> float:
        lengths = [episode.length for episode in episodes] or [0]
        self._longest = max(self._longest, *lengths)
        return fmean(lengths)

    def _round_seconds(self) -> float:
        """A generous guess at the time in which every worker that is needed plays one episode."""
        steps, workers = max(self._schedule.collector.steps, 1), len(self._pool)
        length = (
            1.5 * max(self._trained, self._evaluated) if self._evaluated else 2 * (self._longest or steps / workers)
        )
        length = min(length, self._pool.time_limit or math.inf)
        if self._step_seconds:
            return 1.1 * length * min(workers, self._most_episodes) * self._step_seconds + 1e-3
        return 1.1 * length * workers * (self._budget.elapsed - self._schedule.begun) / steps + 1e-3
