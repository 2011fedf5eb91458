"""Turns play into a dataset's rows. It runs beside a pool, or inside one of its workers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..schema import Schema
from .actions import ActionMap
from .explore import Actor
from .player import Reply, View, copied


class Row(NamedTuple):
    """The arguments of `DatasetWriter.add`."""

    episode: int
    frames: dict[str, Any]
    values: dict[str, ArrayLike]


class Chunk(NamedTuple):
    rows: list[Row]
    env_steps: int


class Recorder:
    """Has an actor play one env's training episodes, which it numbers from `numbers`."""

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
