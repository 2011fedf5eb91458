"""From a camera's raw frames to a network's input, and back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from ..data.errors import LatentpilotError
from ..data.spec import FrameSpec, Layout, infer_spec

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


def plain_spec(shape: tuple[int, ...], layout: Layout | None, dtype: DTypeLike) -> FrameSpec:
    """Frames that reach the network whole: uint8 divided by 255, and any other dtype as it is."""
    spec = infer_spec(shape, dtype, layout)
    if spec is None:
        raise LatentpilotError(f"An array of shape {shape} is not an image, so it cannot be one frame.")
    channels = spec.hwc[2]
    if np.dtype(dtype) == np.uint8:
        return spec
    return replace(spec, kinds=("other",) * channels, low=(0.0,) * channels, high=(1.0,) * channels)


def _library(array: Any) -> Any:
    return torch if isinstance(array, Tensor) else np


def _float32(array: Any) -> Any:
    return array.float() if isinstance(array, Tensor) else array.astype(np.float32, copy=False)


def _patches(mask: Any) -> Any:
    """What is left of a mask (n, C, H, W) without its specks: the pixels that are in a full 2x2 block."""
    join, rows = _library(mask).concatenate, mask[:, :, 1:] & mask[:, :, :-1]
    blocks = rows[..., 1:] & rows[..., :-1]
    rows = join([blocks[..., :1], blocks[..., 1:] | blocks[..., :-1], blocks[..., -1:]], 3)
    return join([rows[:, :, :1], rows[:, :, 1:] | rows[:, :, :-1], rows[:, :, -1:]], 2)


def _by_channel(values: NDArray[Any]) -> NDArray[Any]:
    """Shaped to broadcast over images, which is several times as fast if one value serves all channels."""
    return (values[:1] if (values == values[0]).all() else values)[:, None, None]


class Prepare(nn.Module):
    """Crops, resizes and scales to 0..1, in the same way for training and for use. Holes in depth become exactly 0."""

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        self.spec = spec
        (top, _, left, _), (height, width) = spec.crop, spec.cropped
        self._window = (slice(None), slice(top, top + height), slice(left, left + width)) if any(spec.crop) else None
        self._resized, self._has_depth = spec.seen != spec.cropped, bool(spec.depths)
        self._bytes = spec.dtype == "uint8" and not spec.depths
        self._narrow = {*zip(spec.low, spec.high, strict=True)} != {(0, 255)}
        # In uint8 this is seven times as fast as in float.
        self.resize: Callable[[Tensor], Tensor] = partial(
            F.interpolate, size=spec.seen, mode="bilinear", antialias=True
        )
        low, high = np.array([spec.low, spec.high], np.result_type(spec.dtype, np.float32))
        self._low, self._span = _by_channel(low), _by_channel(np.where(high > low, high - low, 1))
        self._is_depth = _by_channel(np.array(spec.kinds) == "depth")
        # Follows the module to its device.
        self._home = nn.Buffer(torch.zeros(()), persistent=False)

    def shrink(self, frames: Tensor) -> Tensor:
        """(n, H, W, C) on the CPU to (n, C, h, w): bytes in 0..255 if uint8 is enough, and otherwise 0..1."""
        images = (frames[self._window] if self._window else frames).permute(0, 3, 1, 2)
        if not self._bytes or self._narrow:
            # NumPy is twice as fast on the few frames of one step, but only torch can be exported or differentiated.
            traced = images.requires_grad or torch.jit.is_tracing() or torch.compiler.is_compiling()  # pyright: ignore[reportPrivateImportUsage]
            with np.errstate(all="ignore"):
                images, read = map(torch.as_tensor, self._readings(images if traced else images.numpy()))
            if self._bytes:
                images = (255 * images.clamp(0, 1)).round().byte()
            elif self._resized and self._has_depth:
                # Average over the pixels that are not holes, so that those do not drag their neighbours nearer.
                share = self.resize(read.float())
                return torch.where(share > 0.25, self.resize(images) / share.clamp(min=0.25), 0)
        return self.resize(images) if self._resized else images

    def _readings(self, raw: Any) -> tuple[Any, Any]:
        """An array or a tensor on the 0..1 scale with 0 in its holes, and which of its pixels are not holes."""
        xp = _library(raw)
        values = _float32((raw - xp.asarray(self._low)) / xp.asarray(self._span))
        if self.spec.bounded:
            inside = values.clip(0, 1)
            beyond = (values - inside).clip(-1e9, 1e9)
            values = inside + beyond / (1 + abs(beyond))
        read = xp.isfinite(values)
        if self._has_depth:
            raw, is_depth = _float32(raw), xp.asarray(self._is_depth)
            far = is_depth & (raw >= self.spec.no_reading)
            missing = far | (is_depth & (raw <= 0))
            if not self.spec.holes:
                read = read & ~missing
            else:
                values[values == 0] = -_BLACK
                values[is_depth & (raw == 0)] = _BLACK
                values[far] = _TOO_FAR
                read = read & (~missing | _patches(missing)) if self.spec.holes == "specks" else read
        values[~read] = 0
        return values, read

    @property
    def device(self) -> torch.device:
        return self._home.device

    def scale(self, images: Tensor) -> Tensor:
        return images.to(self.device) / 255 if self._bytes else images.to(self.device)

    def forward(self, frames: Tensor) -> Tensor:
        return self.scale(self.shrink(frames).contiguous())

    def restore(self, images: Tensor) -> NDArray[Any]:
        """(n, C, h, w) in 0..1 to (n, h, w, C) in the frames' own dtype and units."""
        levels = images.clamp(0, 1).cpu().numpy()
        values = np.where(self._is_depth & (levels < _NO_READING), 0, levels * self._span + self._low)
        if np.dtype(self.spec.dtype).kind != "f":
            values = values.round()
        return values.transpose(0, 2, 3, 1).astype(self.spec.dtype, order="C")
