"""Batches of prepared frames from a dataset of any size, and the frames that are held out of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.dataset.reader import Dataset
from ...data.envs.recipe import Recipe
from ...data.schema import DESIRED
from ...data.spec import FrameSpec
from ..preprocess import Prepare, as_tensor
from ..settings import AeSettings

Indices = NDArray[np.int64]
_READ_BYTES = 16 << 20
# A goal's picture stays the same for a whole episode.
_GOAL_STRIDE = 8


def hold_out(episode: Indices, share: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Split frames into training and validation. Neighbouring frames are near copies, so they stay together.

    Whole episodes are held out if some are short enough, and otherwise the last frames as one block.
    """
    wanted = min(max(1, math.ceil(share * len(episode))), len(episode) // 2)
    lengths = np.bincount(episode)
    order = rng.permutation(np.flatnonzero(lengths <= min(2 * wanted, len(episode) // 2)))
    enough = np.flatnonzero(np.cumsum(lengths[order]) >= wanted)
    enough = enough[enough < len(lengths) - 1]
    held = np.isin(episode, order[: enough[0] + 1]) if len(enough) else np.arange(len(episode)) >= len(episode) - wanted
    return np.flatnonzero(~held), np.flatnonzero(held)


class Images(Protocol):
    def __getitem__(self, indices: Indices, /) -> Tensor:
        """Images (n, C, h, w) in 0..1."""
        ...


class FrameLoader:
    """Reads frames when they are first asked for, and keeps as many as fit, shrunk, on the training device.

    Frames are numbered camera after camera.
    """

    def __init__(self, dataset: Dataset, keys: str | Sequence[str], prepare: Prepare, cache_bytes: int) -> None:
        self._keys = keys = [keys] if isinstance(keys, str) else list(keys)
        self._dataset, self._prepare = dataset, prepare
        self._chunk = max(1, _READ_BYTES // dataset.frames([0], keys[0]).nbytes)
        count = len(keys) * len(dataset)
        first = self.shrunk(np.zeros(1, np.int64))
        self._cache = first.new_empty(min(count, cache_bytes // first.nbytes), *first.shape[1:])
        self._slot = np.full(count, -1)
        self._used = 0

    def shrunk(self, indices: Indices) -> Tensor:
        """Frames as `Prepare.shrink` gives them, read past the cache."""
        cameras, rows = np.divmod(indices, len(self._dataset))
        cuts = np.union1d(np.arange(self._chunk, len(rows), self._chunk), np.flatnonzero(np.diff(cameras)) + 1)
        images = [
            self._prepare.shrink(as_tensor(self._dataset.frames(chunk, self._keys[camera])))
            for chunk, camera in zip(np.split(rows, cuts), cameras[np.r_[0, cuts]], strict=True)
        ]
        return torch.cat(images).contiguous().to(self._prepare.device)

    def __getitem__(self, indices: Indices) -> Tensor:
        new = np.unique(indices[self._slot[indices] < 0])[: len(self._cache) - self._used]
        if len(new):
            self._slot[new] = np.arange(self._used, self._used + len(new))
            self._cache[self._used : self._used + len(new)] = self.shrunk(new)
            self._used += len(new)
        slots = torch.from_numpy(self._slot[indices]).to(self._cache.device)
        cached = self._slot[indices] >= 0
        if cached.all():
            return self._prepare.scale(self._cache.index_select(0, slots))
        images = self._cache.new_empty(len(indices), *self._cache.shape[1:])
        images[slots >= 0] = self._cache[slots[slots >= 0]]
        images[slots < 0] = self.shrunk(indices[~cached])
        return self._prepare.scale(images)


class TrainValSplit(NamedTuple):
    """Images are numbered camera after camera, `length` for each. `moving` is the training ones, less any goals."""

    images: Images
    episode: Indices
    train: Indices
    moving: Indices
    held: Indices
    length: int
    recipe: Recipe | None


def split_dataset(
    dataset: Dataset, keys: Sequence[str], spec: FrameSpec, settings: AeSettings, seed: int, device: torch.device
) -> TrainValSplit:
    loader = FrameLoader(dataset, keys, Prepare(spec).to(device), settings.cache_mb << 20)
    train, held = hold_out(dataset.episode, settings.validation, np.random.default_rng(seed))
    episode = np.concatenate([dataset.episode + number * dataset.episodes for number in range(len(keys))])
    offsets = {key: number * len(dataset) for number, key in enumerate(keys)}
    shown = np.concatenate([train[:: _GOAL_STRIDE if key == DESIRED else 1] + offsets[key] for key in keys])
    watched = [offsets[key] for key in keys if key != DESIRED] or [0]
    moving, held = (np.concatenate([rows + offset for offset in watched]) for rows in (train, held))
    return TrainValSplit(loader, episode, shown, moving, held, len(dataset), dataset.recipe)
