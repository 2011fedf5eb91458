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
# Where 0 and "too far" are shown. Exactly 0 would be a hole, which the autoencoder fills.
_BLACK, _TOO_FAR = 1e-6, 0.03


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Share an array with torch, copying only if torch cannot take it as it is."""
    if array.dtype != np.uint8:
        # Wide types stay so until their offset has been taken away.
        return torch.from_numpy(array.astype(np.result_type(array, np.float32)))
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


def _patches(mask: Tensor) -> Tensor:
    """What is left of a mask (n, C, H, W) without its specks: the pixels that are in a full 2x2 block."""
    rows = mask[:, :, 1:] & mask[:, :, :-1]
    blocks = F.pad((rows[..., 1:] & rows[..., :-1]).byte(), [1] * 4).bool()
    rows = blocks[:, :, 1:] | blocks[:, :, :-1]
    return rows[..., 1:] | rows[..., :-1]


class Prepare(nn.Module):
    """Crops, resizes and scales to 0..1, in the same way for training and for use. Holes in depth become exactly 0."""

    low: Tensor
    span: Tensor

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        self.spec = spec
        (top, _, left, _), (height, width) = spec.crop, spec.cropped
        self._window = (slice(None), slice(top, top + height), slice(left, left + width)) if any(spec.crop) else None
        self._size = None if spec.seen == spec.cropped else spec.seen
        self._has_depth = bool(spec.depths)
        self._bytes = spec.dtype == "uint8" and not spec.depths
        self._narrow = {*zip(spec.low, spec.high, strict=True)} != {(0, 255)}
        # In uint8 this is seven times as fast as in float.
        self.resize: Callable[[Tensor], Tensor] = partial(
            F.interpolate, size=spec.seen, mode="bilinear", antialias=True
        )
        low, high = np.array([spec.low, spec.high], np.result_type(spec.dtype, np.float32))[..., None, None]
        # These stay on the CPU, where `shrink` works, and keep the frames' precision.
        self._low, self._span = as_tensor(low), as_tensor(np.where(high > low, high - low, 1))
        self._is_depth = torch.tensor([kind == "depth" for kind in spec.kinds]).view(-1, 1, 1)
        self.register_buffer("low", self._low.float(), persistent=False)
        self.register_buffer("span", self._span.float(), persistent=False)

    def shrink(self, frames: Tensor) -> Tensor:
        """(n, H, W, C) on the CPU to (n, C, h, w): bytes in 0..255 if uint8 is enough, and otherwise 0..1."""
        images = (frames[self._window] if self._window else frames).permute(0, 3, 1, 2)
        if self._bytes and not self._narrow:
            return self._resize(images)
        values = ((images - self._low) / self._span).float()
        if self._bytes:
            return self._resize((255 * values.clamp(0, 1)).round().byte())
        if self.spec.bounded:
            inside = values.clamp(0, 1)
            values = inside + F.softsign((values - inside).clamp(-1e9, 1e9))
        if self._has_depth:
            return self._shrink_readings(images.float(), values)
        return self._resize(values.nan_to_num(0, 0, 0))

    def _resize(self, images: Tensor) -> Tensor:
        return self.resize(images) if self._size else images

    def _shrink_readings(self, raw: Tensor, values: Tensor) -> Tensor:
        """Average over the pixels that are not holes, so that those do not drag their neighbours nearer."""
        read, far = values.isfinite(), self._is_depth & (raw >= self.spec.no_reading)
        missing = far | (self._is_depth & (raw <= 0))
        if not self.spec.holes:
            read = read & ~missing
        else:
            values = torch.where(values == 0, -_BLACK, values)
            values = torch.where(far, _TOO_FAR, torch.where(missing & (raw == 0), _BLACK, values))
            read = read & (~missing | _patches(missing)) if self.spec.holes == "specks" else read
        if self._size:
            share = self._resize(read.float())
            values, read = self._resize(torch.where(read, values, 0)) / share.clamp(min=0.25), share > 0.25
        return torch.where(read, values, 0)

    def scale(self, images: Tensor) -> Tensor:
        return images.to(self.low.device) / 255 if self._bytes else images.to(self.low.device)

    def forward(self, frames: Tensor) -> Tensor:
        return self.scale(self.shrink(frames).contiguous())

    def restore(self, images: Tensor) -> NDArray[Any]:
        """(n, C, h, w) in 0..1 to (n, h, w, C) in the frames' own dtype and units."""
        values = images.clamp(0, 1) * self.span + self.low
        values = torch.where(self._is_depth.to(images.device) & (images < _NO_READING), 0, values)
        if np.dtype(self.spec.dtype).kind != "f":
            values = values.round()
        return values.permute(0, 2, 3, 1).cpu().numpy().astype(self.spec.dtype, order="C")
