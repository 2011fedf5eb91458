"""Follows one camera's frames, and says whether they are black, frozen or noise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import Fault
from ..spec import RGB, FrameSpec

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
