"""Plays a pool's first env at random, and notes what it sees."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..envs.explore import explorer_for
from ..envs.pool import EnvPool, env_seeds
from ..errors import Fault, FaultError
from ..schema import Observation
from ..system.budget import Budget
from .camera_log import CameraLog

# Decisions played from each seed. The longest stretch outlasts a still opening.
LONGEST_STRETCH = 400
_STRETCHES = (24, 48, 96, LONGEST_STRETCH)
# After the first stretch, while nothing has changed: the picture may be one of a few that only a reset swaps.
_GLANCES = (2,) * 16
_EXPLORER_DECISIONS = 25


class Moment(NamedTuple):
    """An observation, valid until the next one is asked for. `first` says that it opens an episode."""

    observation: Observation
    reward: float
    first: bool


class Trace(NamedTuple):
    """A moment, small enough to keep and compare."""

    checksum: int
    reward: float
    first: bool

    @classmethod
    def of(cls, moment: Moment) -> "Trace":
        checksum = 0
        for value in moment.observation.values():
            checksum = zlib.crc32(value.tobytes(), checksum)
        return cls(checksum, moment.reward, moment.first)


def wander(pool: EnvPool, seed: int, decisions: int, variant: int = 0) -> Iterator[Moment]:
    """Explore from a seeded reset. Another `variant` takes other actions. No command is pending between moments."""
    explorer = explorer_for(pool.actions, pool.recipe, seed + 1 + variant)
    pool.reset(0, seed, training=True)
    view = pool.receive(0).view
    yield Moment(view.observation, 0.0, True)
    last = None
    for count in range(decisions):
        # In real time, a fresh start in the middle of an episode would be a jerk.
        if last if pool.recipe.realtime else count % _EXPLORER_DECISIONS == 0:
            explorer.reset()
        pool.step(0, explorer.act(view.observation))
        view, outcome, last = pool.receive(0)
        yield Moment((last or view).observation, outcome.reward, False)
        if last:
            yield Moment(view.observation, 0.0, True)


class Trial:
    """`faults` holds what the env was caught at outright, and `traces` what followed each seed."""

    def __init__(self, pool: EnvPool, seed: int) -> None:
        self._pool, self._seed = pool, seed
        self.cameras = {
            key: CameraLog(spec, f'"{key}" in {pool.recipe.id}') for key, spec in pool.schema.cameras.items()
        }
        self.faults: dict[tuple[str, str], Fault] = {}
        self.traces: dict[int, list[Trace]] = {}

    def play(self, enough: Callable[[], bool], budget: Budget) -> None:
        """Play every stretch, unless `enough` says so or the budget ends first."""
        seeds = env_seeds(self._seed, "check", len(_STRETCHES) + len(_GLANCES))
        for seed, decisions in zip(seeds, self._lengths(), strict=False):
            trace = self.traces[seed] = []
            try:
                for moment in wander(self._pool, seed, decisions):
                    trace.append(Trace.of(moment))
                    for key, camera in self.cameras.items():
                        camera.add(moment.observation[key], moment.first)
                    for fault in self._pool.breaches(0):
                        self._note(fault)
                    if enough() or budget.over():
                        return
            except FaultError as error:
                self._note(error.fault)
                if enough() or budget.over():
                    return

    def _lengths(self) -> Iterator[int]:
        yield _STRETCHES[0]
        if not all(camera.changes for camera in self.cameras.values()):
            yield from _GLANCES
        yield from _STRETCHES[1:]

    def _note(self, fault: Fault) -> None:
        # The same fault recurs with other numbers. Its subject is what comes before the env's name.
        key = fault.kind, fault.problem.partition(self._pool.recipe.id)[0]
        if key not in self.faults or fault.fatal > self.faults[key].fatal:
            self.faults[key] = fault
