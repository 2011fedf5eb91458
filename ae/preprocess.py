"""From a camera's raw frames to a network's input, and back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ..data.spec import FrameSpec

# On the 0..1 scale, halfway between missing depth and the nearest reading.
_NO_READING = 0.045


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Share an array with torch, copying only if torch cannot take it as it is."""
    if array.dtype != np.uint8:
        return torch.from_numpy(array.astype(np.float32))
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


class Prepare(nn.Module):
    """Crops, resizes and scales to 0..1, in the same way for training and for use. Missing depth becomes exactly 0."""

    low: Tensor
    span: Tensor
    is_depth: Tensor

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        self.spec = spec
        (top, _, left, _), (height, width) = spec.crop, spec.cropped
        self._window = (slice(None), slice(top, top + height), slice(left, left + width)) if any(spec.crop) else None
        self._size = None if spec.seen == spec.cropped else spec.seen
        self._has_depth = bool(spec.depths)
        # In uint8 this is seven times as fast as in float.
        self.resize: Callable[[Tensor], Tensor] = partial(
            F.interpolate, size=spec.seen, mode="bilinear", antialias=True
        )
        low, high = (torch.tensor(bound).view(-1, 1, 1) for bound in (spec.low, spec.high))
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("span", torch.where(high > low, high - low, 1), persistent=False)
        is_depth = torch.tensor([kind == "depth" for kind in spec.kinds]).view(-1, 1, 1)
        self.register_buffer("is_depth", is_depth, persistent=False)

    def shrink(self, frames: Tensor) -> Tensor:
        """(n, H, W, C) on the CPU to (n, C, h, w), still in the frames' own units."""
        images = (frames[self._window] if self._window else frames).permute(0, 3, 1, 2)
        if self._has_depth:
            return self._shrink_readings(images.float())
        if images.is_floating_point():
            images = torch.where(images.isfinite(), images, self.low.cpu())
        return self._resize(images)

    def _resize(self, images: Tensor) -> Tensor:
        return self.resize(images) if self._size else images

    def _shrink_readings(self, images: Tensor) -> Tensor:
        """Average over the pixels that have a reading, so that holes do not drag their neighbours nearer."""
        read = images.isfinite() & (~self.is_depth.cpu() | ((images > 0) & (images < self.spec.no_reading)))
        if self._size:
            share = self._resize(read.float())
            images, read = self._resize(torch.where(read, images, 0)) / share.clamp(min=0.25), share > 0.25
        return torch.where(read, images, self.low.cpu())

    def scale(self, images: Tensor) -> Tensor:
        return images.to(self.low.device).sub(self.low).div_(self.span)

    def forward(self, frames: Tensor) -> Tensor:
        return self.scale(self.shrink(frames).contiguous())

    def restore(self, images: Tensor) -> NDArray[Any]:
        """(n, C, h, w) in 0..1 to (n, h, w, C) in the frames' own dtype and units."""
        values = images.clamp(0, 1) * self.span + self.low
        values = torch.where(self.is_depth & (images < _NO_READING), 0, values)
        if np.dtype(self.spec.dtype).kind != "f":
            values = values.round()
        return values.permute(0, 2, 3, 1).cpu().numpy().astype(self.spec.dtype, order="C")
