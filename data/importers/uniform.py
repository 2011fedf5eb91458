"""Decodes an import's frames, and holds them to the size and kind of the first, as one dataset needs."""

from functools import lru_cache
from typing import Any, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..dataset.shard import check_frame_size
from ..errors import LatentpilotError
from ..spec import FrameSpec, Layout, infer_spec
from .pixels import TooLarge, resize
from .recording import Picture, Pictures, Skipped

Frames = dict[str, NDArray[Any]]


def decode(pictures: Pictures) -> Frames | Skipped:
    """One moment's frames as their source has them. One damaged camera loses the moment."""
    frames: Frames = {}
    for key, picture in pictures.items():
        try:
            frame = picture.decode()
        except TooLarge as error:
            raise error.naming(picture.name) from error
        if frame is None:
            return Skipped(picture.name)
        frames[key] = frame
    return frames


@lru_cache(64)
def _spec(shape: tuple[int, ...], dtype: np.dtype[Any], layout: Layout) -> FrameSpec:
    return cast(FrameSpec, infer_spec(shape, dtype, layout))


def _resized(spec: FrameSpec, size: tuple[int, int] | None) -> FrameSpec:
    sides = dict(zip("HW", size or (), strict=False))
    return replace(spec, shape=tuple(sides.get(axis, old) for axis, old in zip(spec.layout, spec.shape, strict=True)))


class Uniform:
    """`source_bytes` is what one moment decodes to before any resizing."""

    def __init__(self, pictures: Pictures, frames: Frames, size: tuple[int, int] | None) -> None:
        self.cameras = {
            key: _resized(_spec(frame.shape, frame.dtype, pictures[key].layout), size) for key, frame in frames.items()
        }
        self.source_bytes = sum(frame.nbytes for frame in frames.values())
        self._names = {key: picture.name for key, picture in pictures.items()}
        self._forms = {key: (spec.hwc, np.dtype(spec.dtype)) for key, spec in self.cameras.items()}
        self._size = size
        for key, spec in self.cameras.items():
            check_frame_size(self._names[key], spec.hwc, spec.dtype)

    def load(self, pictures: Pictures) -> Frames | Skipped:
        """One moment's frames, each (H, W, C) as the dataset has them."""
        if pictures.keys() != self.cameras.keys():
            raise LatentpilotError(
                f"{next(iter(pictures.values())).name} belongs to the cameras {', '.join(pictures)}, "
                f"but earlier frames to {', '.join(self.cameras)}. Import them separately."
            )
        frames = decode(pictures)
        if isinstance(frames, Skipped):
            return frames
        return {key: self._fit(key, pictures[key], frame) for key, frame in frames.items()}

    def _fit(self, key: str, picture: Picture, frame: NDArray[Any]) -> NDArray[Any]:
        if picture.layout == "HWC" and (frame.shape, frame.dtype) == self._forms[key]:
            return frame
        found, spec = _spec(frame.shape, frame.dtype, picture.layout), self.cameras[key]
        same_kind = found.dtype == spec.dtype and found.hwc[2] == spec.hwc[2]
        if same_kind and (self._size or found.hwc == spec.hwc):
            return resize(found.channels_last(frame[None])[0], spec.hwc[:2], spec.kinds)
        resizing = f"Give them one size with latentpilot import --size HxW, such as --size {spec.hwc[0]}x{spec.hwc[1]}."
        raise LatentpilotError(
            f"{picture.name} is {found}, but {self._names[key]} is {spec}. "
            + (resizing if same_kind else "Import each kind of frame separately.")
        )
