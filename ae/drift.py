"""How unlike an encoder's data a frame is.

The score is taken from the image, not from the latent: an encoder maps a covered lens to the middle of its latents,
where it looks more usual than any real frame.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.errors import LatentpilotError
from ..data.spec import FrameSpec

_GRID = 4
# A camera's noise, as a variance in 0..1. Less contrast than this counts as none.
_NOISE = 1e-4
# Brings the log of a variance to about the spread that colours have.
_CONTRAST_WEIGHT = 0.05
# The share of the mean variance that is allowed in every direction, also in those that the data never took.
_SHRINKAGE = 0.1
_QUANTILE = 0.99
# Frames that vary in every direction are this far away on average. A scene that hardly varies stays well below it, and
# a pose that its recording seldom showed must not count as drift.
_LEAST_THRESHOLD = 1.0
_TENSORS = "centre", "axes"


class Sketch(nn.Module):
    """Prepared images (n, C, h, w) as rows: the mean colour and the contrast in each cell of a coarse grid."""

    down: Tensor
    across: Tensor

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        down, across = (F.adaptive_avg_pool1d(torch.eye(side), _GRID) for side in spec.seen)
        self.register_buffer("down", down.T.contiguous(), persistent=False)
        self.register_buffer("across", across, persistent=False)
        self.size = (spec.hwc[2] + 1) * _GRID**2

    def forward(self, images: Tensor) -> Tensor:
        colour, squares = (self.down @ values @ self.across for values in (images, images * images))
        variance = (squares - colour * colour).mean(1, keepdim=True).clamp(min=0)
        return torch.cat([colour, _CONTRAST_WEIGHT * (variance + _NOISE).log()], 1).flatten(1)


class Drift(nn.Module):
    """The Mahalanobis distance of prepared images' sketches from the data's, scaled so that 1 is the threshold."""

    centre: Tensor
    axes: Tensor

    def __init__(self, spec: FrameSpec, centre: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.sketch = Sketch(spec)
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("axes", axes, persistent=False)

    @classmethod
    def fit(cls, spec: FrameSpec, sketches: Tensor, block: Tensor) -> "Drift":
        """The threshold comes from scoring each `block` of frames with a fit that never saw it."""
        held = [
            _distance(sketches[block == number], *_gaussian(sketches[block != number]))
            for number in block.unique()
            if (block != number).any()
        ]
        threshold = max(_LEAST_THRESHOLD, float(torch.cat(held).quantile(_QUANTILE)) if held else 0)
        centre, axes = _gaussian(sketches)
        return cls(spec, centre, axes / threshold)

    @classmethod
    def stored(cls, spec: FrameSpec, tensors: Mapping[str, Tensor], key: str, path: Path) -> "Drift | None":
        """What a file's tensors hold for the camera `key`, if anything."""
        found = [tensors[name].float() for part in _TENSORS if (name := f"{key}/drift.{part}") in tensors]
        if not found:
            return None
        size = Sketch(spec).size
        if [part.shape for part in found] != [(size,), (size, size)]:
            raise LatentpilotError(f"{path} is damaged: its drift statistics do not match its frames.")
        return cls(spec, *found)

    def tensors(self) -> dict[str, Tensor]:
        return {f"drift.{part}": self.get_buffer(part) for part in _TENSORS}

    def forward(self, images: Tensor) -> Tensor:
        return _distance(self.sketch(images), self.centre, self.axes)


def _gaussian(sketches: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and axes along which the distance from it is 1 on average."""
    centre = sketches.mean(0)
    offsets = (sketches - centre).double()
    variances, axes = torch.linalg.eigh(offsets.T @ offsets / len(offsets))
    variances = variances + (_SHRINKAGE * variances.mean()).clamp(min=_NOISE)
    return centre, (axes / variances.sqrt() / math.sqrt(len(centre))).float()


def _distance(sketches: Tensor, centre: Tensor, axes: Tensor) -> Tensor:
    return ((sketches - centre) @ axes).square().sum(1).sqrt()
