"""Random play that gets somewhere, by noise that is correlated in time, and the dataset rows that any play makes."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..realtime.limit import Limit
from ..schema import Observation, Schema
from .actions import ActionMap
from .player import Reply, View, copied
from .recipe import Recipe

# Each episode draws its own memory, in decisions: some tasks need jitter to stay alive, others a long push.
_MEMORY = (1.0, 20.0)
# In real time, in seconds: that memory, and the lag that takes the jerks out of it.
_SMOOTH_MEMORY, _LAG = (0.25, 1.0), 0.2


class Actor(Protocol):
    """Plays one env of a pool, choosing from `ActionMap.space`."""

    def reset(self) -> None: ...

    def act(self, observation: Observation) -> NDArray[Any]: ...


class Explorer:
    """Ornstein-Uhlenbeck noise for continuous actions, and sticky choices for discrete ones."""

    def __init__(self, actions: ActionMap, seed: int, memory: tuple[float, float] = _MEMORY) -> None:
        self._axes, self._memory = actions.axes, memory
        self._classes = actions.classes
        self._rng = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self._keep = 1 - 1 / np.exp(self._rng.uniform(*np.log(self._memory)))
        self._value = self._draw()

    def _draw(self) -> NDArray[Any]:
        return self._rng.integers(self._classes) if self._classes else self._rng.standard_normal(self._axes)

    def act(self, observation: Observation) -> NDArray[Any]:
        if self._classes:
            self._value = np.where(self._rng.random(self._axes) < self._keep, self._value, self._draw())
            return self._value
        self._value = self._keep * self._value + np.sqrt(1 - self._keep**2) * self._draw()
        return np.tanh(self._value).astype(np.float32)


class SmoothExplorer:
    """For real motors: slower noise through a low-pass filter, which sets out from rest in each episode."""

    def __init__(self, actions: ActionMap, recipe: Recipe, seed: int) -> None:
        assert recipe.hz
        rate = recipe.hz / recipe.repeat
        shortest, longest = (max(2.0, seconds * rate) for seconds in _SMOOTH_MEMORY)
        self._noise = Explorer(actions, seed, (shortest, longest))
        self._follow = None if actions.classes else min(0.5, 1 / (_LAG * rate))
        self._value = self._rest = Limit(actions, recipe).last

    def reset(self) -> None:
        self._noise.reset()
        self._value = self._rest

    def act(self, observation: Observation) -> NDArray[Any]:
        aim = self._noise.act(observation)
        self._value = aim if self._follow is None else self._value + self._follow * (aim - self._value)
        return self._value


def explorer_for(actions: ActionMap, recipe: Recipe, seed: int) -> Actor:
    return SmoothExplorer(actions, recipe, seed) if recipe.realtime else Explorer(actions, seed)


class Row(NamedTuple):
    """The arguments of `DatasetWriter.add`."""

    episode: int
    frames: dict[str, Any]
    values: dict[str, ArrayLike]


class Chunk(NamedTuple):
    rows: list[Row]
    env_steps: int


class Recorder:
    """Has an actor play one env's training episodes, which it numbers from `numbers`. It may run in a worker."""

    def __init__(self, schema: Schema, actions: ActionMap, actor: Actor, numbers: Iterator[int]) -> None:
        self._schema, self._actions, self._actor, self._numbers = schema, actions, actor, numbers
        self._episode = next(numbers)
        # A frame is complete once its reward is known.
        self._waiting: tuple[View, NDArray[Any]] | None = None
        actor.reset()

    def act(self, reply: Reply) -> tuple[NDArray[Any], list[Row]]:
        """The next choice, and the rows that this reply completes."""
        (view, outcome, last), complete = reply, []
        if self._waiting:
            before, chosen = self._waiting
            action = outcome.applied.action if outcome.applied else self._actions.to_env(chosen)
            complete.append(self._row(before, action=action, reward=outcome.unshaped, terminal=False))
        if last:
            complete.append(self._row(View(copied(last.observation), last.state), terminal=outcome.terminated))
            self._episode = next(self._numbers)
            self._actor.reset()
        view = View(copied(view.observation), view.state)
        choice = self._actor.act(view.observation)
        self._waiting = view, np.array(choice)
        return choice, complete

    def _row(self, view: View, **values: ArrayLike) -> Row:
        sensors = {key: view.observation[key] for key in self._schema.sensors} | view.state
        frames = {key: view.observation[key] for key in self._schema.cameras}
        return Row(self._episode, frames, values | {f"sensors/{key}": value for key, value in sensors.items()})
