"""From a camera's raw frames to a network's input, and back."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ..data.spec import FrameSpec


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Share an array with torch, copying only if torch cannot take it as it is."""
    if array.dtype != np.uint8:
        return torch.from_numpy(array.astype(np.float32))
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


class Prepare(nn.Module):
    """Crops, resizes and scales to 0..1, in the same way for training and for use."""

    low: Tensor
    span: Tensor

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        self.spec = spec
        low, high = (torch.tensor(bound).view(-1, 1, 1) for bound in (spec.low, spec.high))
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("span", torch.where(high > low, high - low, 1), persistent=False)

    def shrink(self, frames: Tensor) -> Tensor:
        """(n, H, W, C) on the CPU to (n, C, h, w), still in the frames' own units."""
        spec = self.spec
        (top, _, left, _), (height, width) = spec.crop, spec.cropped
        images = frames[:, top : top + height, left : left + width].permute(0, 3, 1, 2)
        if images.is_floating_point():
            images = torch.where(images.isfinite(), images, self.low.cpu())
        if spec.seen != spec.cropped:
            # In uint8 this is seven times as fast as in float.
            images = F.interpolate(images, spec.seen, mode="bilinear", antialias=True)
        return images.contiguous()

    def scale(self, images: Tensor) -> Tensor:
        return images.to(self.low.device).sub(self.low).div_(self.span)

    def forward(self, frames: Tensor) -> Tensor:
        return self.scale(self.shrink(frames))

    def restore(self, images: Tensor) -> NDArray[Any]:
        """(n, C, h, w) in 0..1 to (n, h, w, C) in the frames' own dtype and units."""
        values = images.clamp(0, 1) * self.span + self.low
        if np.dtype(self.spec.dtype).kind != "f":
            values = values.round()
        return values.permute(0, 2, 3, 1).cpu().numpy().astype(self.spec.dtype, order="C")
