"""The images that an autoencoder learns from, and those that it is checked on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..data.dataset import Dataset
from ..data.envs.recipe import Recipe
from ..data.schema import DESIRED
from ..data.spec import FrameSpec
from .feed import Feed, Images, Indices, hold_out
from .prepare import Prepare
from .settings import AeSettings

# A goal's picture stays the same for a whole episode.
_GOAL_STRIDE = 8


class Material(NamedTuple):
    """Images are numbered camera after camera, `length` for each. `moving` is the training ones, less any goals."""

    images: Images
    episode: Indices
    train: Indices
    moving: Indices
    held: Indices
    length: int
    recipe: Recipe | None


def read_material(
    dataset: Dataset, keys: Sequence[str], spec: FrameSpec, settings: AeSettings, seed: int, device: torch.device
) -> Material:
    feed = Feed(dataset, keys, Prepare(spec).to(device), settings.cache_mb << 20)
    train, held = hold_out(dataset.episode, settings.validation, np.random.default_rng(seed))
    episode = np.concatenate([dataset.episode + number * dataset.episodes for number in range(len(keys))])
    offsets = {key: number * len(dataset) for number, key in enumerate(keys)}
    shown = np.concatenate([train[:: _GOAL_STRIDE if key == DESIRED else 1] + offsets[key] for key in keys])
    watched = [offsets[key] for key in keys if key != DESIRED] or [0]
    moving, held = (np.concatenate([rows + offset for offset in watched]) for rows in (train, held))
    return Material(feed, episode, shown, moving, held, len(dataset), dataset.recipe)
