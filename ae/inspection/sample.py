"""A bounded sample of a dataset's frames, their latents, and what a latent looks like as an image."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.errors import LatentpilotError
from ..training.loader import Indices, hold_out
from .subject import Latents, Subject

FRAMES = 4000
MIN_FRAMES = 16
_HELD_OUT = 0.25
# A dimension is dead below this standard deviation: in the units of train-ae, or else as a share of the largest.
_DEAD, _DEAD_SHARE = 0.05, 1e-3
_NEIGHBOURS = 10


class Sample:
    """Rows count within the sample: `latents[row]` belongs to the dataset's frame `indices[row]`."""

    def __init__(self, subject: Subject, frames: int | None = None, seed: int = 0) -> None:
        self.subject, dataset = subject, subject.dataset
        if len(dataset) < MIN_FRAMES:
            raise LatentpilotError(f"{dataset} holds {len(dataset)} frames. Record at least {MIN_FRAMES}.")
        rng = np.random.default_rng(seed)
        count = frames or min(FRAMES, subject.affordable_frames)
        # Frames come in consecutive pairs, because actions and speeds show only in a change.
        pairs = len(dataset) // 2
        first = 2 * rng.choice(pairs, min(pairs, max(count, MIN_FRAMES) // 2), replace=False)
        self.indices: Indices = np.sort(np.concatenate([first, first + 1]))
        self.episode: Indices = dataset.episode[self.indices]
        self.held = np.isin(np.arange(len(self)), hold_out(self.episode, _HELD_OUT, rng)[1])
        self.latents = subject.encode(self.indices)
        self.std = self.latents.std(0, dtype=float)
        rounding = 1e-5 * np.abs(self.latents).max(0)
        self.alive = self.std > np.maximum(rounding, _DEAD if subject.trained else _DEAD_SHARE * self.std.max())
        self.standard = self.standardise(self.latents)

    def __len__(self) -> int:
        return len(self.indices)

    def standardise(self, latents: Latents) -> NDArray[np.float64]:
        """In standard deviations from the sample's mean; dead dimensions are 0."""
        return (latents - self.latents.mean(0)) / np.where(self.alive, self.std, np.inf)

    def spread(self, count: int) -> Indices:
        """At most `count` rows, evenly spaced."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(np.int64)

    def images(self, rows: Indices) -> Tensor:
        return self.subject.images(self.indices[rows])

    @torch.no_grad()
    def draw(self, latents: Latents, apart_from: Indices | None = None) -> Tensor:
        """Decode latents or, with no decoder, find the frames whose latents are nearest.

        `apart_from` gives each latent's own row. That frame and those just around it would match trivially.
        """
        if model := self.subject.autoencoder:
            parts = self.subject.batches(len(latents))
            return torch.cat([model.rebuild(torch.from_numpy(latents[part]).float()).cpu() for part in parts])
        distance = (self.standard**2).sum(1) - 2 * self.standardise(latents) @ self.standard.T
        if apart_from is not None:
            gap = np.abs(self.indices[apart_from, None] - self.indices)
            distance[gap <= min(_NEIGHBOURS, len(self) // 4)] = np.inf
        return self.images(distance.argmin(1))


def principal(table: NDArray[np.floating], count: int) -> NDArray[np.float64]:
    """The rows' coordinates along at most `count` directions of most variance, the largest first."""
    centred = torch.from_numpy(table - table.mean(0)).float()
    left, sizes, _ = torch.svd_lowrank(centred, min(count + 8, *centred.shape), niter=3)
    return (left * sizes)[:, :count].double().numpy()
