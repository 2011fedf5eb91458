"""What the training loop asks of a learner."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ..agent.policy import Policy
from ..replay.replay import Replay


class Decisions(NamedTuple):
    """One choice for each env, as (envs, axes), and whether it was made at random."""

    choices: NDArray[Any]
    random: NDArray[np.bool_]


class Learner(ABC):
    """At each step, the loop calls `sample` while the envs are at rest, then `act`, then `update` while they step."""

    # All its weights.
    network: nn.Module
    # The share of its decisions that it now makes at random.
    random_share = 0.0

    @abstractmethod
    def sample(self, replay: Replay, decisions: float) -> Any:
        """What the next `update` learns from, now that this many more decisions have been made."""

    @abstractmethod
    def act(self, inputs: NDArray[Any]) -> Decisions:
        """Explore."""

    @abstractmethod
    def update(self, sampled: Any) -> None: ...

    @abstractmethod
    def policy(self) -> Policy:
        """A copy of the greedy policy as it is now."""

    @abstractmethod
    def set_progress(self, used: float) -> None:
        """Schedules follow the share of the budget that is used, and not a count of steps."""

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.network.parameters())
