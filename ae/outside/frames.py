"""The frames that an outside network takes, and how one that learned from photographs wants them prepared."""

from functools import lru_cache
from typing import Annotated

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import DTypeLike, NDArray
from PIL import Image
from torch import Tensor

from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec, Layout, infer_spec
from ...data.system.stored import Positive, Record

Side = Annotated[int, msgspec.Meta(ge=1, le=4096)]


def plain_spec(shape: tuple[int, ...], layout: Layout | None, dtype: DTypeLike) -> FrameSpec:
    """Frames that reach the network whole: uint8 divided by 255, and any other dtype as it is."""
    spec = infer_spec(shape, dtype, layout)
    if spec is None:
        raise LatentpilotError(f"An array of shape {shape} is not an image, so it cannot be one frame.")
    channels = spec.hwc[2]
    if np.dtype(dtype) == np.uint8:
        return spec
    return replace(spec, kinds=("other",) * channels, low=(0.0,) * channels, high=(1.0,) * channels)


class Photo(Record, frozen=True):
    """Resized by Pillow, cut to the centre, and normalised."""

    # Height and width, or the shorter side alone. As a union of a pair and a bounded int, it would crash msgspec 0.23.
    resize: Annotated[tuple[Side, ...], msgspec.Meta(min_length=1, max_length=2)]
    # Pillow's number for the filter.
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]
    crop: tuple[Side, Side]
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]

    def apply(self, images: Tensor) -> Tensor:
        """Grey or RGB images (n, C, h, w) in 0..1, of any size, to the model's input (n, 3, *crop)."""
        sides = int(images.shape[2]), int(images.shape[3])
        resized = self.resize if len(self.resize) == 2 else [int(self.resize[0] * side / min(sides)) for side in sides]
        down, across = (
            images.new_tensor(_weights(*sizes, self.resample)) for sizes in zip(sides, resized, self.crop, strict=True)
        )
        # Pillow resizes the rows, then the columns, and keeps whole levels after each.
        levels = _levels(down @ _levels(_levels(images * 255) @ across.T))
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return (levels / 255 - mean) / std


def _levels(values: Tensor) -> Tensor:
    return torch.floor(values + 0.5).clamp(0, 255)


@lru_cache(maxsize=16)
def _weights(before: int, after: int, kept: int, resample: int) -> NDArray[np.float32]:
    """Pillow's resize along one axis as a matrix (kept, before). Unlike Pillow, a product runs on a GPU and exports."""
    matrix = np.asarray(Image.fromarray(np.eye(before, dtype=np.float32)).resize((before, after), resample))
    first = (after - kept) // 2
    return matrix[first : first + kept]
