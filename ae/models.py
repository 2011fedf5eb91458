"""The autoencoder: a dense latent, beside keypoints where the camera is fixed."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.system.stored import Count, Natural, Record

# The dense latent is read from, and grown into, a grid with this many pixels a cell.
_COARSE = 16
_SHARPNESS = 4.0


class Architecture(Record, frozen=True, tag="conv"):
    """The latent is `keypoints` x values, as many y values, and then `dense` numbers."""

    keypoints: Natural
    dense: Count
    width: Count
    # Channels in which 0 means "no reading".
    depths: tuple[Natural, ...] = ()

    @property
    def latent_dim(self) -> int:
        return 2 * self.keypoints + self.dense


class Code(NamedTuple):
    """A latent (n, latent_dim), and the log of where each keypoint looks (n, keypoints, rows, columns)."""

    latent: Tensor
    attention: Tensor | None


def shares(attention: Tensor) -> Tensor:
    """Attention as probabilities. The floor keeps out denormal floats, which CPUs are very slow at."""
    return attention.clamp(min=-30).exp()


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2), nn.ReLU(inplace=True)]


class Autoencoder(nn.Module):
    """Works on images (n, C, h, w) in 0..1, as their change from a background, so nothing is spent on what stays.

    All layers work on cells of `patch` x `patch` pixels. Keypoints need small cells; without them, larger ones are
    twice as fast.
    """

    def __init__(self, architecture: Architecture, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.architecture = architecture
        points = architecture.keypoints
        self.patch = patch = 4 if points else 8
        width = architecture.width if points else 2 * architecture.width
        coarse = [math.ceil(side / _COARSE) for side in size]
        rows, columns = (cells * _COARSE // patch for cells in coarse)
        self._size, self._padding = size, [0, columns * patch - size[1], 0, rows * patch - size[0]]
        self.background, self.contrast = nn.Buffer(torch.zeros(channels, *size)), nn.Buffer(torch.ones(()))
        is_depth = torch.tensor([index in architecture.depths for index in range(channels)]).view(-1, 1, 1)
        self.is_depth = nn.Buffer(is_depth, persistent=False)
        # Both axes share one unit, half of the longer side, so that distances between keypoints are true.
        self.cell = 2 / max(rows, columns)
        centres = ((torch.arange(cells) - (cells - 1) / 2) * self.cell for cells in (rows, columns))
        self.cell_y, self.cell_x = (nn.Buffer(axis, persistent=False) for axis in centres)

        flat = width * math.prod(coarse)
        self.stem = nn.Sequential(*_conv(channels, width, patch, patch), *(_conv(width, width) if points else []))
        self.summarise = nn.Sequential(
            *_conv(width, width, stride=2),
            *_conv(width, width, stride=2 if points else 1),
            nn.Flatten(),
            nn.Linear(flat, architecture.dense),
        )
        self.expand = nn.Sequential(
            nn.Linear(architecture.latent_dim, flat), nn.ReLU(), nn.Unflatten(1, (width, *coarse))
        )
        if points:
            self.locate = nn.Conv2d(width, 3 * points, 1)
            self.draw = nn.Conv2d(points, width, 1)
            self.grow = nn.Sequential(
                nn.ConvTranspose2d(width, width, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(width, width, 2, 2)
            )
        else:
            self.grow = nn.Sequential(*_conv(width, width), nn.ConvTranspose2d(width, width, 4, 2, 1))
        mix = _conv(width, width) if points else []
        self.paint = nn.Sequential(nn.ReLU(inplace=True), *mix, nn.Conv2d(width, channels * patch**2, 1))
        self.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]

    def holes(self, images: Tensor) -> Tensor:
        """Missing depth. Where there is usually no reading, as in the sky, its absence is scenery and not a hole."""
        return (images == 0) & (self.is_depth & (self.background > 0))

    def fill(self, images: Tensor) -> Tensor:
        """Holes show the background, so that they do not look like things that move."""
        return torch.where(self.holes(images), self.background, images) if self.architecture.depths else images

    def pad(self, images: Tensor) -> Tensor:
        return F.pad(images, self._padding) if any(self._padding) else images

    def change(self, images: Tensor) -> Tensor:
        """The change from the background, at about unit size and padded to whole cells."""
        return self.pad((self.fill(images) - self.background) / self.contrast)

    def encode(self, images: Tensor) -> Code:
        return self.encode_change(self.change(images))

    def encode_change(self, change: Tensor) -> Code:
        features = self.stem(change)
        dense = self.summarise(features)
        if not self.architecture.keypoints:
            return Code(dense, None)
        logits, shift_x, shift_y = self.locate(features).contiguous().chunk(3, 1)
        attention = (logits * _SHARPNESS).flatten(2).log_softmax(2).view_as(logits)
        weights = shares(attention)
        # A soft-argmax snaps to the centres of cells; each cell's own shift restores the precision between them.
        x = (weights * (self.cell_x + self.cell * shift_x)).sum((2, 3))
        y = (weights * (self.cell_y[:, None] + self.cell * shift_y)).sum((2, 3))
        return Code(torch.cat([x, y, dense], 1), attention)

    def to_cells(self, change: Tensor) -> Tensor:
        """A change as `paint_cells` gives it. Training compares cells, which spares shuffling pixels and gradients."""
        cells = change.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(4)

    def paint_cells(self, latent: Tensor) -> Tensor:
        """The change that a latent stands for, as (n, rows, columns, C, pixels of a cell)."""
        features = self.grow(self.expand(latent).contiguous(memory_format=torch.channels_last))
        if points := self.architecture.keypoints:
            across = self._bumps(self.cell_x, latent[:, :points])
            down = self._bumps(self.cell_y, latent[:, points : 2 * points])
            features = features + self.draw((3 * down[:, :, None] * across[:, None]).permute(0, 3, 1, 2))
        return self.paint(features).permute(0, 2, 3, 1).unflatten(3, (-1, self.patch**2))

    def _bumps(self, cells: Tensor, centres: Tensor) -> Tensor:
        """Gaussians one cell wide, as (n, cells, keypoints)."""
        return shares(-0.5 * ((cells[:, None] - centres[:, None]) / self.cell) ** 2)

    def decode(self, latent: Tensor) -> Tensor:
        change = F.pixel_shuffle(self.paint_cells(latent).flatten(3).permute(0, 3, 1, 2), self.patch)
        return torch.addcmul(self.background, change[..., : self._size[0], : self._size[1]], self.contrast)
