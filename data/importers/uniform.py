"""Holds every row of an import to the shapes of the first, as one dataset needs."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import LatentpilotError
from ..progress import say
from ..spec import FrameSpec, infer_spec
from .decoding import Decoded


def _spec(frame: NDArray[Any]) -> FrameSpec:
    return cast(FrameSpec, infer_spec(frame.shape, frame.dtype, "HWC"))


class Uniform:
    def __init__(self, first: Decoded) -> None:
        self.cameras = {key: _spec(frame) for key, frame in first.frames.items()}
        self._names = {key: picture.name for key, picture in first.moment.pictures.items()}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._ragged: set[str] = set()

    def check_frames(self, row: Decoded) -> None:
        pictures = row.moment.pictures
        if pictures.keys() != self.cameras.keys():
            raise LatentpilotError(
                f"{next(iter(pictures.values())).name} belongs to the cameras {', '.join(pictures)}, "
                f"but earlier frames to {', '.join(self.cameras)}. Import them separately."
            )
        for key, frame in row.frames.items():
            spec = self.cameras[key]
            same_kind = frame.dtype == spec.dtype and frame.shape[2] == spec.hwc[2]
            if same_kind and frame.shape == spec.hwc:
                continue
            resizing = f"Give them one size with --size HxW, such as --size {spec.hwc[0]}x{spec.hwc[1]}."
            raise LatentpilotError(
                f"{pictures[key].name} is {_spec(frame)}, but {self._names[key]} is {spec}. "
                + (resizing if same_kind else "Import each kind of frame separately.")
            )

    def fitting(self, values: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Leave out values whose length varies, as a lidar's scans may."""
        kept: dict[str, ArrayLike] = {}
        for name, value in values.items():
            shape = np.shape(value)
            if self._shapes.setdefault(name, shape) == shape:
                kept[name] = value
            elif name not in self._ragged:
                self._ragged.add(name)
                say(f'"{name}" changes shape. It is stored as NaN wherever it is not {self._shapes[name]}.')
        return kept
