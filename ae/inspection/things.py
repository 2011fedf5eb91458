"""Finds the things that move, from frames alone, so that losing a small one can be noticed without labels.

A spot is a local peak of difference from the background. Spots that look alike, over all frames, are one thing.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..training.calibrate import survey
from ..training.loader import Indices
from ..training.objectives import foreground
from .sample import Sample

# In pixels: the square that one spot covers.
WINDOW = 9
_SPOTS_PER_FRAME = 24
_MAX_LOOKS = 16
_LIKENESS = 0.35
# The share of frames that a thing must be seen in. Under a moving camera it must also be the only one of its kind
# there, or every patch of texture would count.
_SEEN_FIXED, _SEEN_MOVING = 0.33, 0.7
# A thing is single if it makes exactly one spot in this share of the frames that show it.
_SINGLE = 0.75
# Against a moving background, only differences this many times the usual threshold stand out.
_MOVING_CONTRAST = 2.0


class Spots(NamedTuple):
    """Each has a row of the sample, a place (y, x), and a look: its colour's direction, and its size."""

    row: Indices
    place: Indices
    look: NDArray[np.float32]

    def where(self, chosen: NDArray[np.bool_]) -> "Spots":
        return Spots(self.row[chosen], self.place[chosen], self.look[chosen])

    @property
    def alone(self) -> NDArray[np.bool_]:
        """Which are the only one in their frame."""
        return np.bincount(self.row)[self.row] == 1

    @property
    def frames(self) -> int:
        return len(np.unique(self.row))

    @property
    def single(self) -> bool:
        return bool(self.alone.sum() >= _SINGLE * self.frames)

    def track(self, frames: int) -> NDArray[np.float64]:
        """(frames, 2): a single thing's place. NaN where it is not seen, and along an axis that it hardly moves on."""
        place = np.full((frames, 2), np.nan)
        if self.single:
            spots = self.where(self.alone)
            place[spots.row] = spots.place
            low, high = np.percentile(spots.place, [10, 90], axis=0)
            place[:, high - low < max(WINDOW, 0.3 * (high - low).max())] = np.nan
        return place


def _mean(images: Tensor, side: int) -> Tensor:
    for kernel in ((side, 1), (1, side)):
        images = F.avg_pool2d(images, kernel, 1, (kernel[0] // 2, kernel[1] // 2), count_include_pad=False)
    return images


def _patches(images: Tensor, row: Tensor, place: Tensor) -> Tensor:
    """(spots, C, WINDOW, WINDOW)."""
    padded = F.pad(images, [WINDOW // 2] * 4)
    return padded.unfold(2, WINDOW, 1).unfold(3, WINDOW, 1)[row, :, place[:, 0], place[:, 1]]


class Finder:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        scene = survey(sample.images(sample.spread(128)))
        self.fixed_camera, self._background = scene.fixed_camera, scene.background

    def _difference(self, images: Tensor) -> Tensor:
        change = images - self._background
        if self.fixed_camera:
            return change
        coarse = F.avg_pool2d(change, WINDOW, ceil_mode=True)
        return (change - F.interpolate(coarse, change.shape[2:], mode="bilinear")) / _MOVING_CONTRAST

    def _spots(self, rows: Indices) -> Spots:
        change = self._difference(self._sample.images(rows))
        front = foreground(change, 1)[:, None]
        # Peaks are sought on a grid of 2 x 2 cells, which is several times as fast.
        cells = F.avg_pool2d(front * change.abs().amax(1, keepdim=True), 2)
        # The slight ramp leaves one peak on a plateau.
        height = cells + _mean(cells, 3) + torch.linspace(0, 1e-3, cells[0].numel()).view_as(cells[0])
        peaks = (height == F.max_pool2d(height, 5, 1, 2)) & (F.avg_pool2d(front, 2) >= 0.25)
        best, cell = (height * peaks).flatten(1).topk(min(_SPOTS_PER_FRAME, cells[0].numel()))
        row, rank = torch.nonzero(best, as_tuple=True)
        place = 2 * torch.stack([cell[row, rank] // cells.shape[3], cell[row, rank] % cells.shape[3]], 1)
        patches = _patches(change * front, row, place)
        colour = F.normalize(patches[..., 3:7, 3:7].sum((2, 3)))
        strength = patches.abs().amax(1).flatten(1)
        area = strength.sum(1) / strength.amax(1)
        look = torch.cat([colour, 0.4 * area.log()[:, None]], 1)
        return Spots(rows[row.numpy()], place.numpy(), look.numpy())

    def things(self) -> list[Spots]:
        rows = self._sample.rows
        found = map(self._spots, self._sample.subject.batches(rows))
        spots, things = Spots(*map(np.concatenate, zip(*found, strict=True))), []
        while len(spots.row) and len(things) < _MAX_LOOKS:
            looks = torch.from_numpy(spots.look)
            alike = torch.cdist(looks[:: 1 + len(looks) // 100], looks) < _LIKENESS
            commonest = looks[alike[alike.sum(1).argmax()]].mean(0)
            chosen = ((looks - commonest).norm(dim=1) < 1.2 * _LIKENESS).numpy()
            things.append(spots.where(chosen))
            spots = spots.where(~chosen)
        parts = [part for thing in things if len(thing.row) for part in _split(thing)]
        if self.fixed_camera:
            return [part for part in parts if part.frames >= _SEEN_FIXED * len(rows)]
        return [part for part in parts if part.alone.sum() >= _SEEN_MOVING * len(rows)]

    def redrawn(self, thing: Spots, rows: Indices, images: Tensor, rebuilt: Tensor) -> NDArray[np.float32]:
        """For each of a thing's spots in these sorted rows, the share of it that the rebuilt image shows."""
        spots = thing.where(np.isin(thing.row, rows))
        row, place = torch.from_numpy(np.searchsorted(rows, spots.row)), torch.from_numpy(spots.place)
        # The blur forgives a thing that is drawn softly, or a pixel off.
        true, drawn = (_mean(_patches(self._difference(side), row, place), 3) for side in (images, rebuilt))
        return (1 - (true - drawn).square().sum((1, 2, 3)) / true.square().sum((1, 2, 3))).clamp(0, 1).numpy()


def _split(thing: Spots) -> list[Spots]:
    """Take a ball apart from a cup of much the same look, by the cut that best leaves one spot in each frame."""
    if thing.single:
        return [thing]
    centred = thing.look - thing.look.mean(0)
    directions = np.linalg.eigh(centred.T @ centred)[1][:, -2:]
    cuts = [
        along <= limit
        for along in (centred @ np.hstack([directions, -directions])).T
        for limit in np.quantile(along, np.linspace(0.1, 0.7, 13))
    ]
    best = max(cuts, key=lambda cut: thing.where(cut).alone.sum())
    if best.all() or thing.where(best).alone.sum() < _SINGLE * thing.frames:
        return [thing]
    return [thing.where(best), thing.where(~best)]
