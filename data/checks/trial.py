"""Plays a pool's first env at random, and notes whether its frames are black, frozen or noise."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..envs.explore import explorer_for
from ..envs.pool import EnvPool, env_seeds
from ..errors import Fault, FaultError
from ..schema import Observation, checksum
from ..spec import RGB, FrameSpec
from ..system.budget import Budget

# Decisions played from each seed. The longest stretch outlasts a still opening.
LONGEST_STRETCH = 400
_STRETCHES = (24, 48, 96, LONGEST_STRETCH)
# After the first stretch, while nothing has changed: the picture may be one of a few that only a reset swaps.
_GLANCES = (2,) * 16
_EXPLORER_DECISIONS = 25
_SAMPLE = 64
# Equal frames in a row that no healthy opening has: a fade from black is shorter than a still title screen.
_SURELY_BLANK = 100
_SURELY_FROZEN = 250
# Shorter episodes may rightly consist of one picture and one answer.
_SHORTEST_EPISODE = 5
_FIX_BLACK = (
    "Its renderer is probably not drawing. Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa, and "
    "SDL_VIDEODRIVER=dummy blanks some pygame envs. Otherwise check the camera's position and the lights."
)
_FIX_FROZEN = "Draw a new frame in every step and reset, and check that the camera faces what moves."


class CameraLog:
    """Counts what one camera does, and keeps an evenly spaced sample of its frames."""

    def __init__(self, spec: FrameSpec, name: str) -> None:
        self._spec, self._name = spec, name
        self.rgb = spec.kinds == RGB
        self._frames = self._episodes = self._black = 0
        # Frames that differ from the one before; `moves` leaves out resets, and steps to or from black.
        self.changes = self.moves = 0
        self._still = self._still_resets = 0
        self._last = np.empty(0)
        self._sample: list[NDArray[Any]] = []
        self._stride = 1

    def add(self, raw: NDArray[Any], first: bool) -> None:
        """`first` says that the frame opens an episode."""
        frame = self._spec.channels_last(raw[None])[0].copy()
        if self._frames % self._stride == 0:
            self._sample.append(frame)
            if len(self._sample) > _SAMPLE:
                self._sample, self._stride = self._sample[::2], 2 * self._stride
        frame = _finite(frame)
        lit = bool(frame.any())
        if self._frames and not np.array_equal(frame, self._last):
            self.changes += 1
            self.moves += not first and lit and bool(self._last.any())
            self._still = self._still_resets = 0
        else:
            self._still += 1
            self._still_resets += first
        self._frames += 1
        self._episodes += first
        self._black += not lit
        self._last = frame

    @property
    def sample(self) -> NDArray[Any]:
        """Raw frames (n, H, W, C)."""
        return np.array(self._sample, self._spec.dtype).reshape(-1, *self._spec.hwc)

    @property
    def blank(self) -> bool:
        """Whether the latest frame is one flat colour."""
        return bool(self._frames and (self._last == self._last[0, 0]).all())

    def dead(self, alone: bool) -> Fault | None:
        """The fault of a camera that has shown nothing. `alone` says that no other camera has, either."""
        span = f"{self._still} frames in a row, over {self._still_resets} resets"
        if self.blank and self.changes <= 1 and self._still:
            look = "blank (one flat colour)" if self._last.any() else "black"
            # Beside a working camera, a mask or a touch sensor may rightly stay empty.
            certain = self._still >= _SURELY_BLANK and (alone or self.rgb)
            return Fault("black", f"{self._name} is {look}: {span}.", _FIX_BLACK, certain)
        if self._frames > 1 and not self.changes:
            certain = self._still >= _SURELY_FROZEN and alone
            return Fault("frozen", f"{self._name} is frozen: the same picture for {span}.", _FIX_FROZEN, certain)
        return None

    def doubtful(self) -> Fault | None:
        """A fault that is likely, in a camera that has shown something."""
        if self._still >= _SURELY_FROZEN and self._still_resets:
            kind, fix = ("black", _FIX_BLACK) if self.blank else ("frozen", _FIX_FROZEN)
            return Fault(kind, f"{self._name} worked for {self._frames - self._still} frames, then stayed {kind}.", fix)
        if not self.moves and self._frames >= _SHORTEST_EPISODE * self._episodes:
            if 2 * self._black > self._frames:
                return Fault("black", f"{self._name} is black in {self._black} of {self._frames} frames.", _FIX_BLACK)
            return Fault("frozen", f"{self._name} is frozen: it changes at resets, but never in a step.", _FIX_FROZEN)
        sample = _finite(self.sample)
        if sample.dtype == np.uint8 and sample.max() == 1 and not self._spec.declared:
            problem = f"{self._name} is almost black: its values are 0 and 1, but the range of uint8 frames is 0..255."
            return Fault("black", problem, "Multiply by 255 before casting to uint8, or declare it as 0..1.")
        if _is_noise(sample):
            problem = f"{self._name} is pure noise: no pixel resembles its neighbours, or itself in another frame."
            fix = "Check that it is not observation_space.sample(), an unwritten buffer, or a covered lens."
            return Fault("noise", problem, fix)
        return None


def _finite(frames: NDArray[Any]) -> NDArray[Any]:
    return np.nan_to_num(frames, posinf=0, neginf=0) if frames.dtype.kind == "f" else frames


def _is_noise(frames: NDArray[Any]) -> bool:
    """Any scene under the noise, even one dot, shows as a correlation or as values that noise would not reach."""
    values = frames[:: max(1, len(frames) // 8)].astype(np.float32)
    values -= values.mean((0, 1, 2), np.float64)
    variance = np.square(values).mean()
    if len(values) < 2 or not variance or np.square(values).max() > 10**2 * variance:
        return False
    # Channels may all hold the same noise, so they do not count as more evidence.
    chance = 0.005 + 5 / np.sqrt(values[1:, ..., 0].size)
    along = (np.moveaxis(values, axis, 0) for axis in range(3))
    return all(abs((rows[1:] * rows[:-1]).mean()) < chance * variance for rows in along)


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
        return cls(checksum(moment.observation), moment.reward, moment.first)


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
