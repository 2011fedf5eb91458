"""Random play that gets somewhere: noise that is correlated in time."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .envs.actions import ActionMap
from .schema import Observation

# Each episode draws its own memory, in decisions: some tasks need jitter to stay alive, others a long push.
_MEMORY = (1.0, 20.0)


class Actor(Protocol):
    """Plays one env of a pool, choosing from `ActionMap.space`."""

    def reset(self) -> None: ...

    def act(self, observation: Observation) -> NDArray[Any]: ...


class Explorer:
    """Ornstein-Uhlenbeck noise for continuous actions, and sticky choices for discrete ones."""

    def __init__(self, actions: ActionMap, seed: int) -> None:
        self._axes = actions.axes
        self._classes = actions.classes
        self._rng = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self._keep = 1 - 1 / np.exp(self._rng.uniform(*np.log(_MEMORY)))
        self._value = self._draw()

    def _draw(self) -> NDArray[Any]:
        return self._rng.integers(self._classes) if self._classes else self._rng.standard_normal(self._axes)

    def act(self, observation: Observation) -> NDArray[Any]:
        if self._classes:
            self._value = np.where(self._rng.random(self._axes) < self._keep, self._value, self._draw())
            return self._value
        self._value = self._keep * self._value + np.sqrt(1 - self._keep**2) * self._draw()
        return np.tanh(self._value).astype(np.float32)
