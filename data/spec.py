"""What a camera's frames look like. Settled when they are first seen, and stored from then on."""

import math
from typing import Any, Literal

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from numpy.typing import DTypeLike, NDArray

from .errors import LatentpilotError
from .system.stored import Count, Natural, Record

Layout = Literal["HWC", "CHW", "HW", "THWC", "TCHW"]
Kind = Literal["colour", "depth", "other"]
Crop = tuple[Natural, Natural, Natural, Natural]
Size = tuple[Count, Count]

MIN_SIDE = 8
MAX_CHANNELS = 16
# Frames of up to 160x120 are learned at their own size; larger ones are shrunk to about 80x80.
KEPT_AREA = 160 * 120
SHRUNK_AREA = 80 * 80
RGB: tuple[Kind, ...] = ("colour",) * 3


class FrameSpec(Record, frozen=True):
    """A camera's frames as its source gives them (`shape`, `layout`), and the part that an encoder sees."""

    shape: tuple[Count, ...]
    layout: Layout
    dtype: str
    kinds: tuple[Kind, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    crop: Crop = (0, 0, 0, 0)
    size: Size | None = None
    # Each channel's bounds in its space, where they are finite. `low` and `high` are what is scaled to 0 and 1.
    declared: tuple[tuple[float, float] | None, ...] | UnsetType = UNSET
    # Which pixels of depth with no reading are hidden from the encoder, if not all: NaN and lone ones, or only NaN.
    holes: Literal["specks", "nan"] | UnsetType = UNSET
    # Whether values beyond `low` and `high` are squeezed into a margin, or scaled like the others.
    bounded: bool | UnsetType = UNSET

    @property
    def hwc(self) -> tuple[int, int, int]:
        """The shape of one frame in a dataset."""
        axes = dict(zip(self.layout, self.shape, strict=True))
        return axes["H"], axes["W"], axes.get("C", 1) * axes.get("T", 1)

    @property
    def order(self) -> list[int]:
        """The source's axes in the order that a dataset has them."""
        return [self.layout.index(axis) for axis in "HWTC" if axis in self.layout]

    @property
    def cropped(self) -> tuple[int, int]:
        top, bottom, left, right = self.crop
        return self.hwc[0] - top - bottom, self.hwc[1] - left - right

    @property
    def seen(self) -> tuple[int, int]:
        """Height and width after crop and resize."""
        return self.size or self.cropped

    @property
    def depths(self) -> tuple[int, ...]:
        """The depth channels."""
        return tuple(index for index, kind in enumerate(self.kinds) if kind == "depth")

    @property
    def no_reading(self) -> float:
        """Depth that reaches this is missing, as are 0 and NaN."""
        return float(np.iinfo(self.dtype).max) if self.dtype in ("uint16", "int16") else math.inf

    def __str__(self) -> str:
        height, width, channels = self.hwc
        names = {("colour",): "grey", RGB: "RGB", ("depth",): "depth", (*RGB, "depth"): "RGB-D"}
        return f"{height}x{width} {names.get(self.kinds, f'{channels}-channel')} ({self.dtype})"

    def same_frames(self, other: "FrameSpec") -> bool:
        return (self.hwc, self.dtype) == (other.hwc, other.dtype)

    def channels_last(self, frames: NDArray[Any]) -> NDArray[Any]:
        """Turn a batch in the source's layout, or already (n, H, W, C), into (n, H, W, C)."""
        if self.layout == "HWC" and frames.shape[1:] == self.shape and frames.dtype == self.dtype:
            return frames
        if frames.dtype.kind == np.dtype(self.dtype).kind == "f":
            frames = frames.astype(self.dtype, copy=False)
        if frames.dtype == self.dtype and frames.shape[1:] == self.shape:
            return frames.transpose(0, *(axis + 1 for axis in self.order)).reshape(len(frames), *self.hwc)
        if frames.dtype == self.dtype and frames.shape[1:] == self.hwc:
            return frames
        raise LatentpilotError(
            f"Expected a batch of {self} frames, shaped {('n', *self.shape)}, but got {frames.dtype} {frames.shape}."
        )

    def viewed(self, crop: Crop, size: Size | None) -> "FrameSpec":
        """The same camera, cropped and resized. With no `size`, large frames are shrunk."""
        height, width = replace(self, crop=crop).cropped
        if min(height, width) < 1:
            raise LatentpilotError(f"The crop {crop} leaves nothing of {self} frames. It counts the pixels removed.")
        if size is None and height * width > KEPT_AREA:
            scale = math.sqrt(SHRUNK_AREA / (height * width))
            size = (max(16, round(height * scale / 16) * 16), max(16, round(width * scale / 16) * 16))
        return replace(self, crop=crop, size=size)

    def covering(self, other: "FrameSpec") -> "FrameSpec":
        """This spec, with ranges wide enough for `other`'s too."""
        low, high = tuple(map(min, self.low, other.low)), tuple(map(max, self.high, other.high))
        return replace(self, low=low, high=high, declared=self.declared or other.declared)

    def declaring(self, low: NDArray[Any], high: NDArray[Any]) -> "FrameSpec":
        """This spec, with the bounds of its `Box`."""
        if self.dtype == "uint8" and (low.max(), high.min()) == (0, 255):
            return self
        lows, highs = self.channels_last(low[None]).min((0, 1, 2)), self.channels_last(high[None]).max((0, 1, 2))
        pairs = zip(map(float, lows), map(float, highs), strict=True)
        # The limits of a wide dtype stand for infinity.
        endless = 1e38 if low.dtype.kind == "f" else 2**16
        return replace(self, declared=tuple(pair if 0 < pair[1] - pair[0] < endless else None for pair in pairs))


def _layouts(shape: tuple[int, ...]) -> list[Layout]:
    if len(shape) == 2:
        return ["HW"] if min(shape) >= 2 * MIN_SIDE else []
    found: list[Layout] = []
    for layout in ("HWC", "CHW", "THWC", "TCHW"):
        if len(layout) == len(shape):
            axes = dict(zip(layout, shape, strict=True))
            side = min(axes["H"], axes["W"])
            if side >= MIN_SIDE and axes["C"] <= min(side, MAX_CHANNELS):
                found.append(layout)
    return found


def usual_kinds(channels: int, dtype: str) -> tuple[Kind, ...]:
    """What the channels of one unstacked frame most likely hold."""
    if channels == 1:
        return ("colour",) if dtype == "uint8" else ("depth",)
    if channels == 4:
        return *RGB, "other" if dtype == "uint8" else "depth"
    return ("colour" if channels % 3 == 0 else "other",) * channels


def infer_spec(shape: tuple[int, ...], dtype: DTypeLike, layout: Layout | None = None) -> FrameSpec | None:
    """Describe arrays of this shape as frames, or return None if they are not images.

    uint8 frames span 0..255. The range of any other dtype is a placeholder until `DatasetWriter` measures it.
    """
    layouts: list[Layout] = [layout] if layout and len(layout) == len(shape) else _layouts(shape)
    if not layouts:
        return None
    if len(layouts) > 1:
        raise LatentpilotError(
            f"Frames of shape {shape} could be {' or '.join(layouts)}. Say which: --set env.layout=HWC"
        )
    name = np.dtype(dtype).name
    spec = FrameSpec(tuple(map(int, shape)), layouts[0], name, (), (), ())
    channels, stacked = spec.hwc[2], spec.shape[0] if "T" in spec.layout else 1
    kinds = usual_kinds(channels // stacked, name) * stacked
    high = 255.0 if name == "uint8" else 1.0
    return replace(spec, kinds=kinds, low=(0.0,) * channels, high=(high,) * channels)
