"""Torch's antialiased resize in operators that ONNX has. Its own Resize rounds differently, which moves actions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.spec import FrameSpec

# Torch resizes uint8 with 16-bit weights, which have at most this many binary places.
_MOST_PLACES = 22


class _Axis(nn.Module):
    """Resizes the second axis, as a weighted sum of the few slices that each output reads."""

    taps: Tensor
    weights: Tensor

    def __init__(self, before: int, after: int, whole: bool) -> None:
        super().__init__()
        eye = torch.eye(before, dtype=torch.float64 if whole else torch.float32)
        matrix = F.interpolate(eye[None, None], (before, after), mode="bilinear", antialias=True)[0, 0].T
        if whole:
            places = max(p for p in range(_MOST_PLACES + 1) if math.floor(matrix.max() * 2**p + 0.5) < 2**15)
            matrix = (matrix * 2**places + 0.5).floor() / 2**places
        taps = (matrix == 0).int().argsort(dim=1, stable=True)[:, : int((matrix != 0).sum(1).max())]
        self._whole = whole
        self.register_buffer("taps", taps.contiguous())
        self.register_buffer("weights", matrix.gather(1, taps)[:, None])

    def forward(self, values: Tensor) -> Tensor:
        slices = values.flatten(2).index_select(1, self.taps.flatten()).unflatten(1, self.taps.shape)
        # Doubles hold every such sum exactly, so it rounds as torch's integers do.
        sums = (self.weights @ slices.double() + 0.5).to(torch.uint8) if self._whole else self.weights @ slices
        return sums.reshape(len(values), -1, *values.shape[2:])


class PortableResize(nn.Module):
    """Does what `Prepare.resize` does to images (n, C, H, W): bit for bit in uint8, and to rounding in float."""

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        whole = spec.dtype == "uint8" and not spec.depths
        self.down, self.across = (
            nn.Identity() if before == after else _Axis(before, after, whole)
            for before, after in zip(spec.cropped, spec.seen, strict=True)
        )

    def forward(self, images: Tensor) -> Tensor:
        # Frames lie in memory as (n, H, W, C), and onnxruntime is fast at moving one axis at a time.
        narrow = self.across(images.permute(0, 3, 1, 2))
        return self.down(narrow.permute(0, 3, 1, 2)).permute(0, 3, 1, 2)
