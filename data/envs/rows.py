"""Turns play into a dataset's rows. It runs beside a pool, or inside one of its workers."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..dataset.shard import Deflater
from ..spec import FrameSpec
from .explore import Actor, Explorer
from .worker import Reply, Server, View, copied

if TYPE_CHECKING:
    from .pool import EnvPool

# A worker hands over at least this often. It is all that is lost if its env crashes.
_STINT_SECONDS, _STINT_FRAMES = 0.1, 64


class Take(NamedTuple):
    """The arguments of `DatasetWriter.add`."""

    episode: int
    frames: dict[str, Any]
    values: dict[str, ArrayLike]


class Stint(NamedTuple):
    takes: list[Take]
    env_steps: int


def takes(envs: "EnvPool | RandomCollector", seeds: Sequence[int], actors: Sequence[Actor]) -> Iterator[list[Take]]:
    """What each decision completes, for ever. Envs take turns, so that a seed repeats."""
    numbers, schema = itertools.count(), envs.schema
    episodes = [next(numbers) for _ in seeds]
    # A frame is complete once its reward is known.
    waiting: dict[int, tuple[View, NDArray[Any]]] = {}

    def take(episode: int, view: View, **values: ArrayLike) -> Take:
        sensors = {key: view.observation[key] for key in schema.sensors} | view.state
        frames = {key: view.observation[key] for key in schema.cameras}
        return Take(episode, frames, values | {f"sensors/{key}": value for key, value in sensors.items()})

    for index, seed in enumerate(seeds):
        actors[index].reset()
        envs.reset(index, seed, training=True, with_state=True)
    for index in itertools.cycle(range(len(seeds))):
        view, outcome, last = envs.receive(index)
        view, last, complete = _copy(view), last and _copy(last), []
        if last:
            actors[index].reset()
        choice = actors[index].act(view.observation)
        # It steps again while its last frame is being written.
        envs.step(index, choice)
        if index in waiting:
            before, chosen = waiting[index]
            action = outcome.applied.action if outcome.applied else envs.actions.to_env(chosen)
            complete.append(take(episodes[index], before, action=action, reward=outcome.reward, terminal=False))
        if last:
            complete.append(take(episodes[index], last, terminal=outcome.terminated))
            episodes[index] = next(numbers)
        waiting[index] = view, np.array(choice)
        yield complete


def _copy(view: View) -> View:
    return View(copied(view.observation), view.state)


def _packer(spec: FrameSpec) -> Callable[[NDArray[Any]], bytes]:
    deflate = Deflater()
    return deflate if spec.layout == "HWC" else lambda frame: deflate(spec.channels_last(frame[None])[0])


class RandomCollector:
    """Explores a worker's env from within, and compresses its frames there. To `takes`, it is a pool of one."""

    def __init__(self, server: Server, seed: int) -> None:
        self._server, self._steps = server, 0
        self.schema, self.actions = server.description.schema, server.description.actions
        # The writer must measure the range of other frames than bytes.
        self._pack = {key: _packer(spec) for key, spec in self.schema.cameras.items() if spec.dtype == "uint8"}
        self._takes = takes(self, [seed], [Explorer(self.actions, seed + 1)])

    def stint(self, most: int) -> Stint:
        until, self._steps, found = time.monotonic() + _STINT_SECONDS, 0, []
        while len(found) < min(most, _STINT_FRAMES) and time.monotonic() < until:
            found += next(self._takes)
        return Stint(found[:most], self._steps)

    def reset(self, index: int, seed: int, training: bool, with_state: bool) -> None:
        self._command = lambda: self._server.reset(seed, training, with_state, False, self._pack)

    def step(self, index: int, choice: NDArray[Any]) -> None:
        self._command = lambda: self._server.step(choice)

    def receive(self, index: int) -> Reply:
        reply = self._command().with_frames(self._server.slots)
        self._steps += reply.outcome.steps
        return reply
