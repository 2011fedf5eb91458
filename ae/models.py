"""The autoencoder: a dense latent, beside keypoints where the camera is fixed."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.stored import Count, Natural, Record

# The networks work on a grid of PATCH x PATCH pixel cells, which the dense path halves twice more.
PATCH = 4
_STRIDE = 4 * PATCH
X = {}


class Architecture(Record, frozen=True, tag="conv"):
    """The latent is `keypoints` x values, as many y values, and then `dense` numbers."""

    keypoints: Natural
    dense: Natural
    width: Count

    @property
    def latent_dim(self) -> int:
        return 2 * self.keypoints + self.dense


class Code(NamedTuple):
    """A latent (n, latent_dim), and each keypoint's attention (n, keypoints, rows, columns) if there are any."""

    latent: Tensor
    attention: Tensor | None


class Autoencoder(nn.Module):
    """Works on (n, C, h, w) in 0..1, as a difference from the usual image, so no capacity goes to what never moves."""

    background: Tensor
    contrast: Tensor
    cell_y: Tensor
    cell_x: Tensor

    def __init__(self, architecture: Architecture, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.architecture = architecture
        points, dense, width = architecture.keypoints, architecture.dense, architecture.width
        rows, columns = (math.ceil(side / _STRIDE) for side in size)
        self._padding = [0, columns * _STRIDE - size[1], 0, rows * _STRIDE - size[0]]
        self._size = size
        self.register_buffer("background", torch.zeros(channels, *size))
        self.register_buffer("contrast", torch.ones(()))
        # Both axes share one unit, half of the longer side, so that distances between keypoints are true.
        self.cell = 2 / (4 * max(rows, columns))
        for name, cells in (("cell_y", 4 * rows), ("cell_x", 4 * columns)):
            self.register_buffer(name, (torch.arange(cells) - (cells - 1) / 2) * self.cell, persistent=False)

        self.patch = patch = 4 if points else X.get("patch", 8)
        deep = width if points else 2 * width
        fine = width if patch == 4 else deep
        self.stem = nn.Sequential(nn.Conv2d(channels, fine, patch, patch), nn.ReLU(True))
        if points:
            self.stem.extend([nn.Conv2d(width, width, 3, padding=1), nn.ReLU(True)])
            self.locate = nn.Conv2d(width, 3 * points, 1)
            self.draw = nn.Conv2d(points, width, 1)
        self.summarise = nn.Sequential(
            nn.Conv2d(fine, deep, 3, 2, 1),
            nn.ReLU(True),
            nn.Conv2d(deep, deep, 3, 8 // patch, 1),
            nn.ReLU(True),
            nn.Flatten(),
            nn.Linear(deep * rows * columns, dense),
        )
        self.expand = nn.Sequential(
            nn.Linear(architecture.latent_dim, deep * rows * columns),
            nn.ReLU(True),
            nn.Unflatten(1, (deep, rows, columns)),
        )
        self.grow = nn.Sequential(
            nn.ConvTranspose2d(deep, deep, 4, 2, 1) if patch == 4 else nn.Conv2d(deep, deep, 3, 1, 1),
            nn.ReLU(True),
            nn.ConvTranspose2d(deep, fine, *((2, 2) if points else (4, 2, 1))),
        )
        mix = [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(True)] if points else []
        self.paint = nn.Sequential(nn.ReLU(True), *mix, nn.Conv2d(fine, channels * patch**2, 1))
        self.to(memory_format=torch.channels_last)

    def pad(self, images: Tensor) -> Tensor:
        return F.pad(images, self._padding) if any(self._padding) else images

    def change(self, images: Tensor) -> Tensor:
        return (images - self.background).div_(self.contrast)

    def to_cells(self, images: Tensor) -> Tensor:
        """Images as `paint_cells` should give them: (n, rows, columns, C, pixels of a cell)."""
        cells = self.pad(self.change(images)).unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(4)

    def encode(self, images: Tensor) -> Code:
        d = self.change(images)
        if X.get("hp"):
            d = d - F.interpolate(F.avg_pool2d(d, X["hp"], ceil_mode=True), d.shape[2:], mode="bilinear")
        if X.get("dc"):
            d = d - d.mean((2, 3), keepdim=True)
        features = self.stem(self.pad(d))
        dense = self.summarise(features)
        if not self.architecture.keypoints:
            return Code(dense, None)
        logits, shift_x, shift_y = self.locate(features).contiguous().chunk(3, 1)
        attention = (logits * X.get("temp", 4)).flatten(2).softmax(2).view_as(logits)
        # A soft-argmax snaps to the centres of cells; each cell's own shift restores the precision between them.
        x = (attention * (self.cell_x + self.cell * shift_x)).sum((2, 3))
        y = (attention * (self.cell_y[:, None] + self.cell * shift_y)).sum((2, 3))
        return Code(torch.cat([x, y, dense], 1), attention)

    def paint_cells(self, latent: Tensor) -> Tensor:
        points = self.architecture.keypoints
        features = self.grow(self.expand(latent).contiguous(memory_format=torch.channels_last))
        if points:
            x, y = latent[:, None, :points], latent[:, None, points : 2 * points]
            s = self.cell * X.get("sigma", 1.0)
            across, down = (
                torch.exp(-0.5 * ((cells[:, None] - at) / s) ** 2) for cells, at in ((self.cell_x, x), (self.cell_y, y))
            )
            features = features + self.draw((3 * down[:, :, None] * across[:, None]).permute(0, 3, 1, 2))
        return self.paint(features).permute(0, 2, 3, 1).unflatten(3, (-1, self.patch**2))

    def decode(self, latent: Tensor) -> Tensor:
        change = F.pixel_shuffle(self.paint_cells(latent).flatten(3).permute(0, 3, 1, 2), self.patch)
        return torch.addcmul(self.background, change[..., : self._size[0], : self._size[1]], self.contrast)
