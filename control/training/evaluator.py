"""The evaluations during a training, and the time that they take."""

import math
from collections.abc import Sequence
from statistics import fmean

from ...data.envs.player import Episode
from ...data.envs.pool import env_seeds
from ...data.system.budget import Budget
from ..agent.play import Playable, play
from .collector import PoolCollector
from .schedule import WRITING_SECONDS, EvalSchedule

# Shares of a time budget: what one evaluation should cost, and the most that is kept back for the last ones.
_EVALUATION_SHARE = 0.03
_MOST_RESERVED = 0.3


class Evaluator:
    """Plays evaluations in the training's own pool, so that no second set of envs is needed, and plans their cost.

    `later` is how many more the caller will play within the same budget.
    """

    def __init__(
        self, collector: PoolCollector, schedule: EvalSchedule, most_episodes: int, seed: int, later: int = 0
    ) -> None:
        self.collector, self.schedule, self.seconds = collector, schedule, 0.0
        self._budget, self._pool, self._seeds = (
            schedule.budget,
            collector.pool,
            env_seeds(seed, "select", most_episodes),
        )
        self._later, self._longest = later, 0
        self._step_seconds: float | None = None
        # Mean lengths of the latest episodes.
        self._trained, self._evaluated = 0.0, 0.0

    def episodes(self) -> int:
        """Of one evaluation: whole rounds of the pool, as many as a small share of the time allows."""
        if self._endless():
            return 1
        rounds = _EVALUATION_SHARE * self._budget.seconds / self._round_seconds()
        return min(len(self._seeds), len(self._pool) * max(1, int(min(rounds, len(self._seeds)))))

    def play(self, player: Playable) -> list[Episode]:
        """Every episode of an evaluation, or none if there is no time for them all."""
        if self._endless() and not self.schedule.last:
            return []
        left = (self._budget.seconds_left - WRITING_SECONDS) / (1 + self._later)
        budget = Budget(seconds=left if self.schedule.last else min(left, 3 * _EVALUATION_SHARE * self._budget.seconds))
        seeds, before = self._seeds[: self.episodes()], self._pool.env_steps
        episodes = play(self._pool, player, seeds, budget)
        self.note_evaluation(episodes, self._pool.env_steps - before, budget.elapsed)
        return episodes if len(episodes) == len(seeds) else []

    def note_training(self, episodes: Sequence[Episode]) -> None:
        """Keep back the time that the last evaluations will need."""
        self._trained = self._note_lengths(episodes)
        wanted = (1 + self._later) * math.ceil(self.episodes() / len(self._pool)) * self._round_seconds()
        # The first steps are slow, and say little about what an evaluation will cost.
        begun = self.schedule.used() > 0.05
        self.schedule.reserved = min(wanted, _MOST_RESERVED * self._budget.seconds) if begun else 0.0

    def note_evaluation(self, episodes: Sequence[Episode], steps: int, seconds: float) -> None:
        self.seconds += seconds
        self._evaluated = self._note_lengths(episodes)
        if steps > 10 * len(self._pool):
            self._step_seconds = seconds / steps

    def _endless(self) -> bool:
        """Whether an episode may be far longer than all the training so far."""
        return self._pool.time_limit is None and not self.collector.episodes

    def _note_lengths(self, episodes: Sequence[Episode]) -> float:
        lengths = [episode.length for episode in episodes] or [0]
        self._longest = max(self._longest, *lengths)
        return fmean(lengths)

    def _round_seconds(self) -> float:
        """A generous guess at the time in which every worker that is needed plays one episode."""
        steps, workers = max(self.schedule.collector.steps, 1), len(self._pool)
        length = (
            1.5 * max(self._trained, self._evaluated) if self._evaluated else 2 * (self._longest or steps / workers)
        )
        length = min(length, self._pool.time_limit or math.inf)
        if self._step_seconds:
            return 1.1 * length * min(workers, len(self._seeds)) * self._step_seconds + 1e-3
        return 1.1 * length * workers * (self._budget.elapsed - self.schedule.begun) / steps + 1e-3
