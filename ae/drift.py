"""How unlike an encoder's data a frame is.

The score is taken from the image, not from the latent: an encoder maps a covered lens to the middle of its latents,
where it looks more usual than any real frame. What a change of light explains is left out, if the encoder ignores it.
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
# A picture with less contrast than this in every cell is a covered lens, however like a dim scene it is.
_BLANK, _VISIBLE = 0.016, 0.022
# How a frame may be explained: by no change of light, an even one, or an uneven one. What each leaves counts `cost`
# times, as a moved camera looks a little like a shadow. The numbers were chosen on scenes like benchmarks/drift.py's.
_ALLOWED = {
    "cost": (1.0, 1.1, 1.5),
    # What a fit may miss in a cell's colour, and add to its contrast, as a share of the change that it found.
    "missed": (0.0, 0.05, 0.2),
    "added": (0.0, 0.0, 0.3),
    # The contrast that can vanish into white, where more light may show in nothing else.
    "washed out": (0.0, 0.0, 0.026),
}


def _buffers(*tensors: Tensor) -> list[Tensor]:
    return [nn.Buffer(tensor, persistent=False) for tensor in tensors]


class Sketch(nn.Module):
    """Prepared images (n, C, h, w) as rows: the mean colour and the contrast in each cell of a coarse grid."""

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        down, across = (F.adaptive_avg_pool1d(torch.eye(side), _GRID) for side in spec.seen)
        self.down, self.across = _buffers(down.T.contiguous(), across)
        self.size = (spec.hwc[2] + 1) * _GRID**2

    def forward(self, images: Tensor) -> Tensor:
        colour, squares = (self.down @ values @ self.across for values in (images, images * images))
        variance = (squares - colour * colour).mean(1, keepdim=True).clamp(min=0)
        return torch.cat([colour, _CONTRAST_WEIGHT * (variance + _NOISE).log()], 1).flatten(1)


def _lightings(colours: Tensor, lit: Tensor) -> list[Tensor]:
    """What usual changes of light add to cells of these colours (C, cells), as rows: none, even ones, uneven ones."""
    y, x = (axis.flatten() for axis in torch.meshgrid([torch.linspace(-0.75, 0.75, _GRID)] * 2, indexing="ij"))
    grey, tints = (colours * lit).sum(0) / lit.sum(), torch.eye(len(colours))[..., None] * colours
    # Gain, saturation and tint, and then contrast and offset.
    even = [0.15 * change for change in (colours, colours - grey, *tints)] + [0.1 * (colours - 0.5), 0.1]
    # Ramps of added light, and shadows.
    uneven = [0.06 * x, 0.06 * y, *(0.3 * shade * colours for shade in (x, y, x * x / 2, x * y / 2, y * y / 2))]
    ones = lit.expand_as(colours)
    return [torch.stack([change * ones for change in group]).flatten(1) for group in ([0], even, even + uneven)]


class _Relit(nn.Module):
    """A sketch's distance from the data's, under the light that explains it best."""

    def __init__(self, spec: FrameSpec, centre: Tensor, axes: Tensor) -> None:
        super().__init__()
        colours, contrasts = centre[: -(_GRID**2)].view(-1, _GRID**2), _contrasts(centre[-(_GRID**2) :])
        lit, fits = torch.tensor([[float(kind == "colour")] for kind in spec.kinds]), []
        for changes in _lightings(colours, lit):
            # Ridge regression in the score's own units, so a scene that varies much by itself is excused little.
            moves = (changes @ axes[: colours.numel()]).double()
            weights = torch.linalg.solve(moves @ moves.T + torch.eye(len(moves)), moves).T.float()
            fits.append(axes[: colours.numel()] @ weights @ changes)
        self._level = max(float((colours * lit).max()), 0.05)
        self.colours, self.contrasts, self.lit, self.axes = _buffers(colours, contrasts, lit, axes)
        self.fits, self.allowed = _buffers(torch.cat(fits, 1), torch.tensor(list(_ALLOWED.values())))

    def forward(self, sketches: Tensor) -> Tensor:
        # Shapes are (n, explanations, C, cells). Nothing may jump, or an exported copy could round the other way.
        cells, usual = sketches.unflatten(1, (1, -1, _GRID**2)), self.colours
        colours, contrasts = cells[:, :, :-1], _contrasts(cells[:, :, -1:])
        cost, missed, added, washed_out = self.allowed[..., None, None]
        visible = ((contrasts.amax(3, keepdim=True) - _BLANK) / (_VISIBLE - _BLANK)).clamp(0.0, 1.0)
        offsets = colours - usual
        light = (offsets.flatten(1) @ self.fits).unflatten(1, (-1, *usual.shape))
        # No further than training's shadows and brightness go.
        light = visible * light.clamp((-0.6 * usual).clamp(max=-0.3), 0.3 * usual + 0.3)
        size = light.abs().amax((2, 3), keepdim=True)
        left, slack = offsets - light, missed * size * self.lit
        # More light also enlarges whatever differs from the usual frame.
        left = (left - left.clamp(-slack, slack)) / (1 + light / usual.clamp(min=0.01)).clamp(1.0, 1.3)
        # Light scales a cell's contrast, a shadow's edge adds some, and where the cell reaches white some is lost.
        gain, variances = (size * (3 / self._level)).clamp(max=0.5), contrasts.square() - _NOISE
        least, most = ((variances / scale.square() + _NOISE).sqrt() for scale in (1 + gain, 1 - gain))
        white = visible * (((colours * self.lit).amax(2, keepdim=True) + 2 * contrasts - 0.95) * 25).clamp(0.0, 1.0)
        nearest = self.contrasts.clamp(least - added * size, (most + white * size / 2).maximum(white * washed_out))
        left = torch.cat([left, (nearest / self.contrasts).log() * (2 * _CONTRAST_WEIGHT)], 2)
        return ((left * cost).flatten(2) @ self.axes).norm(dim=2).amin(1)


def _contrasts(features: Tensor) -> Tensor:
    """The standard deviations that a sketch's last row stands for."""
    return (features / (2 * _CONTRAST_WEIGHT)).exp()


class Drift(nn.Module):
    """The Mahalanobis distance of prepared images' sketches from the data's, scaled so that 1 is the threshold."""

    def __init__(self, spec: FrameSpec, centre: Tensor, axes: Tensor, ignores_light: bool = False) -> None:
        super().__init__()
        self.sketch = Sketch(spec)
        self.relit = _Relit(spec, centre.cpu(), axes.cpu()) if ignores_light and "colour" in spec.kinds else None
        self.centre, self.axes = _buffers(centre, axes)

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
        if [part.shape for part in found] != [(size,), (size, size)] or not all(p.isfinite().all() for p in found):
            raise LatentpilotError(f"{path} is damaged: its drift statistics do not match its frames.")
        return cls(spec, found[0], found[1])

    def tensors(self) -> dict[str, Tensor]:
        return {f"drift.{part}": self.get_buffer(part) for part in _TENSORS}

    def forward(self, images: Tensor) -> Tensor:
        sketches = self.sketch(images)
        return self.relit(sketches) if self.relit else _distance(sketches, self.centre, self.axes)


def _gaussian(sketches: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and axes along which the distance from it is 1 on average."""
    centre = sketches.mean(0)
    offsets = (sketches - centre).double()
    variances, axes = torch.linalg.eigh(offsets.T @ offsets / len(offsets))
    variances = variances + (_SHRINKAGE * variances.mean()).clamp(min=_NOISE)
    return centre, (axes / variances.sqrt() / math.sqrt(len(centre))).float()


def _distance(sketches: Tensor, centre: Tensor, axes: Tensor) -> Tensor:
    return ((sketches - centre) @ axes).square().sum(1).sqrt()
