"""What is measured from the frames: the scene before training, and the latents after it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .encoder import Statistics
from .feed import Feed, Indices
from .losses import foreground
from .models import Autoencoder

_SAMPLE = 512
_BATCH = 64
# Below this share of pixels in front of the background, the camera counts as fixed.
_FIXED_SHARE = 0.12


class Scene(NamedTuple):
    background: Tensor
    contrast: Tensor
    mean_image: Tensor
    fixed_camera: bool


def spread_over(indices: Indices, count: int) -> Indices:
    """At most `count` of the indices, evenly spaced."""
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)]


def survey(images: Tensor, depths: Sequence[int] = ()) -> Scene:
    """Tell a fixed camera from a moving one by how much of a typical image differs from the median one."""
    images = images.clone()
    for channel in depths:
        missing = images[:, channel] == 0
        usual = images[:, channel].masked_fill(missing, math.nan).nanmedian(0).values
        images[:, channel] = torch.where(missing & (missing.float().mean(0) < 0.5), usual, images[:, channel])
    median, mean = images.median(0).values, images.mean(0)
    share = foreground(images - median, 1).mean((1, 2))
    fixed = bool(share.mean() < _FIXED_SHARE)
    background = median if fixed else mean
    change = (images - background).square().mean((1, 2, 3))
    # With a fixed camera, the size of a change where there is one, however small the things that move.
    change = (change / share.clamp(min=1e-3) / 4).median() if fixed else change.mean()
    return Scene(background, change.sqrt().clamp(min=0.02), mean, fixed)


def decibels(squared_error: float) -> float:
    """PSNR for images in 0..1."""
    return -10 * math.log10(max(squared_error, 1e-10))


def _batches(indices: Indices) -> list[Indices]:
    return np.array_split(indices, math.ceil(len(indices) / _BATCH))


@torch.no_grad()
def psnr(model: Autoencoder, feed: Feed, indices: Indices, instead: Tensor | None = None) -> float:
    """Of the reconstructions of clean frames, or of one image `instead` of them."""
    total = 0.0
    for batch in _batches(indices):
        images = feed[batch]
        rebuilt = model.decode(model.encode(images).latent).clamp(0, 1) if instead is None else instead
        read = ~model.holes(images)
        total += float(((rebuilt - images) * read).square().sum() / read.sum().clamp(min=1)) * len(batch)
    return decibels(total / len(indices))


@torch.no_grad()
def measure(
    model: Autoencoder, scene: Scene, feed: Feed, episode: Indices, train: Indices, held: Indices
) -> Statistics:
    now = spread_over(train, _SAMPLE)
    following = np.minimum(now + 1, len(episode) - 1)
    latents, later = (torch.cat([model.encode(feed[b]).latent for b in _batches(at)]).cpu() for at in (now, following))
    # Floors keep a latent that hardly varies from being blown up into noise.
    std = latents.std(0, correction=0)
    points = 2 * model.architecture.keypoints
    std[:points] = std[:points].clamp(min=model.cell / 2)
    std[points:] = std[points:].clamp(min=0.1)
    moves = ((later - latents) / std)[torch.from_numpy(episode[now] == episode[following])]
    motion = moves.square().mean(0).sqrt().nan_to_num(1.0)
    motion = motion.clamp(min=max(0.01, 0.5 * float(motion.median())))
    held = spread_over(held, _SAMPLE)
    return Statistics(
        *(tuple(values.tolist()) for values in (latents.mean(0), std, motion)),
        fixed_camera=scene.fixed_camera,
        val_psnr=psnr(model, feed, held),
        mean_image_psnr=psnr(model, feed, held, scene.mean_image),
    )
