"""When a training evaluates, and when it ends."""

import math
from collections.abc import Mapping
from typing import Any

from ...data.system.budget import Budget, Interval, stop_requested
from .collector import Collector

WRITING_SECONDS = 1.0


class EvalSchedule:
    """Cuts a budget into equal stages, each of which ends with an evaluation. `stage` counts from 1."""

    def __init__(self, budget: Budget, collector: Collector, stages: int, checkpoint_seconds: float = math.inf) -> None:
        self.budget, self.collector, self.stages = budget, collector, stages
        self.checkpoints = Interval(checkpoint_seconds)
        self.stage, self.finished, self.last = 1, False, False
        # Seconds of the budget: those before learning began, and those that the last evaluations will need.
        self.begun, self.reserved = budget.elapsed, 0.0

    def used(self) -> float:
        available = self.budget.seconds - self.reserved - WRITING_SECONDS - self.begun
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
