"""Shares a training's budget out between learning and evaluations."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ...data.envs.player import Episode
from ...data.system.budget import Budget, stop_requested
from ..pool_env import PoolVecEnv

# Shares of a time budget: what one evaluation should cost, and the most that is kept back for the last ones.
_EVALUATION_SHARE = 0.03
_MOST_RESERVED = 0.3
_WRITING_SECONDS = 1.0


class Pace:
    """`later_evaluations` is how many more the caller will play within the same budget."""

    def __init__(self, env: PoolVecEnv, budget: Budget, most_episodes: int, later_evaluations: int) -> None:
        self._env, self._pool, self._budget = env, env.pool, budget
        self._most_episodes, self._later = most_episodes, later_evaluations
        self._begun, self._reserved, self._longest = budget.elapsed, 0.0, 0
        self._evaluation_step_seconds: float | None = None
        # Mean lengths of the latest episodes.
        self._trained, self._evaluated = 0.0, 0.0

    def state(self) -> dict[str, Any]:
        return {"seconds": self._budget.elapsed, "begun": self._begun, "longest": self._longest}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._budget.spend(state["seconds"])
        self._begun, self._longest = state["begun"], state["longest"]

    def used(self) -> float:
        available = self._budget.seconds - self._reserved - _WRITING_SECONDS - self._begun
        by_time = (self._budget.elapsed - self._begun) / available if available > 0 else 1.0
        return min(1.0, max(by_time, self._env.env_steps / self._budget.steps))

    def over(self) -> bool:
        after_next = self._env.env_steps + len(self._pool) * self._pool.recipe.repeat
        return self.used() >= 1 or after_next > self._budget.steps or stop_requested()

    def episodes_per_evaluation(self) -> int:
        """Whole rounds of the pool, as many as a small share of the time allows."""
        rounds = _EVALUATION_SHARE * self._budget.seconds / self._round_seconds()
        return min(self._most_episodes, len(self._pool) * max(1, int(min(rounds, self._most_episodes))))

    def evaluation_budget(self, last: bool) -> Budget:
        left = (self._budget.seconds_left - _WRITING_SECONDS) / (1 + self._later)
        return Budget(seconds=left if last else min(left, 3 * _EVALUATION_SHARE * self._budget.seconds))

    def note_training(self, episodes: Sequence[Episode]) -> None:
        """Keep back the time that the last evaluations will need."""
        self._trained = self._note_lengths(episodes)
        rounds = math.ceil(self.episodes_per_evaluation() / len(self._pool))
        wanted = (1 + self._later) * rounds * self._round_seconds()
        # The first steps are slow, and say little about what an evaluation will cost.
        self._reserved = min(wanted, _MOST_RESERVED * self._budget.seconds) if self.used() > 0.05 else 0.0

    def note_evaluation(self, episodes: Sequence[Episode], steps: int, seconds: float) -> None:
        self._evaluated = self._note_lengths(episodes)
        if steps > 10 * len(self._pool):
            self._evaluation_step_seconds = seconds / steps

    def _note_lengths(self, episodes: Sequence[Episode]) -> float:
        lengths = [episode.length for episode in episodes] or [0]
        self._longest = max(self._longest, *lengths)
        return fmean(lengths)

    def _round_seconds(self) -> float:
        """A generous guess at the time in which every worker that is needed plays one episode."""
        steps = max(self._env.env_steps, 1)
        if self._evaluated:
            length = 1.5 * max(self._trained, self._evaluated)
        else:
            length = 2 * (self._longest or steps / len(self._pool))
        length, workers = min(length, self._pool.time_limit or math.inf), len(self._pool)
        if self._evaluation_step_seconds:
            return 1.1 * length * min(workers, self._most_episodes) * self._evaluation_step_seconds + 1e-3
        return 1.1 * length * workers * (self._budget.elapsed - self._begun) / steps + 1e-3
