"""Brings rewards in any unit to about 1, so that every learner sees the same task."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class RewardScale:
    """One over the root mean square of the rewards that are not 0, so that rare ones are not blown up.

    It only ever shrinks: an agent that earns less than random play did is not pressed harder. `fixed` overrules it.
    """

    def __init__(self, fixed: float | None = None) -> None:
        self._fixed, self._squares, self._paid, self._unit = fixed, 0.0, 0, 0.0

    def observe(self, rewards: NDArray[Any]) -> None:
        rewards = rewards.astype(float, copy=False)
        self._squares += float(rewards @ rewards)
        self._paid += int(np.count_nonzero(rewards))

    def value(self) -> float:
        self._unit = max(self._unit, math.sqrt(self._squares / max(self._paid, 1)))
        return self._fixed or 1 / (self._unit or 1)

    def state_dict(self) -> Sequence[Any]:
        return self._squares, self._paid, self._unit

    def load_state_dict(self, state: Sequence[Any]) -> None:
        self._squares, self._paid, self._unit = state
