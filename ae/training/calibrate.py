"""What is measured from the frames: the scene before training, and the latents after it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.dataset.reader import Dataset
from ...data.spec import FrameSpec
from ..drift import Drift, Sketch
from ..encoder import Encoder, Statistics, batches
from ..models import Autoencoder
from .loader import FrameLoader, Images, Indices, TrainValSplit
from .objectives import foreground, in_front

_SAMPLE = 512
_BATCH = 64
_DRIFT_SAMPLE = 1024
# Neighbouring frames are near copies, so they are held out together, as one of this many stretches of the dataset.
_DRIFT_BLOCKS = 5
# Below this share of pixels in front of the background, the camera counts as fixed.
_FIXED_SHARE = 0.12
_MOST_BACKDROPS = 6
# A backdrop is the median of this many images.
_ALIKE = 15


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


def find_backdrops(images: Tensor, first: Tensor) -> Tensor:
    """Add the empty scenes of images that `first` does not suit, as when a game has gone on to its next room."""
    backdrops = first[None]
    while len(backdrops) < _MOST_BACKDROPS:
        images = images[foreground(in_front(images, backdrops), 1).mean((1, 2)) > 2 * _FIXED_SHARE]
        if len(images) < _ALIKE:
            break
        # By overall colour: the nearest images pixel by pixel would have their objects in the same places too.
        colours = images.mean((2, 3))
        alike = (colours - colours[len(images) // 2]).abs().sum(1).argsort()[:_ALIKE]
        backdrops = torch.cat([backdrops, images[alike].median(0, keepdim=True).values])
    return backdrops


def decibels(squared_error: float) -> float:
    """PSNR for images in 0..1."""
    return -10 * math.log10(max(squared_error, 1e-10))


@torch.no_grad()
def psnr(model: Autoencoder, loader: Images, indices: Indices, instead: Tensor | None = None) -> float:
    """Of the reconstructions of clean frames, or of one image `instead` of them."""
    total = 0.0
    for batch in batches(indices, _BATCH):
        images = loader[batch]
        rebuilt = model.decode(model.encode(images).latent).clamp(0, 1) if instead is None else instead
        read = ~model.holes(images)
        total += float(((rebuilt - images) * read).square().sum() / read.sum().clamp(min=1)) * len(batch)
    return decibels(total / len(indices))


@torch.no_grad()
def measure(model: Autoencoder, scene: Scene, split: TrainValSplit) -> Statistics:
    loader, episode = split.images, split.episode
    now, held = spread_over(split.moving, _SAMPLE), spread_over(split.held, _SAMPLE)
    following = np.minimum(now + 1, len(episode) - 1)
    latents, later = (
        torch.cat([model.encode(loader[b]).latent for b in batches(at, _BATCH)]).cpu() for at in (now, following)
    )
    # Floors keep a latent that hardly varies from being blown up into noise.
    std = latents.std(0, correction=0)
    points = 2 * model.architecture.keypoints
    std[:points] = std[:points].clamp(min=model.cell / 2)
    std[points:] = std[points:].clamp(min=0.1)
    moves = ((later - latents) / std)[torch.from_numpy(episode[now] == episode[following])]
    motion = moves.square().mean(0).sqrt().nan_to_num(1.0)
    motion = motion.clamp(min=max(0.01, 0.5 * float(motion.median())))
    return Statistics(
        *(tuple(values.tolist()) for values in (latents.mean(0), std, motion)),
        fixed_camera=scene.fixed_camera,
        val_psnr=psnr(model, loader, held),
        mean_image_psnr=psnr(model, loader, held, scene.mean_image),
    )


@torch.no_grad()
def measure_drift(spec: FrameSpec, loader: Images, indices: Indices, length: int) -> Drift:
    """Fit a drift score to these frames of a dataset that is `length` long."""
    sample, sketch = spread_over(indices, _DRIFT_SAMPLE), Sketch(spec)
    sketches = torch.cat([sketch(loader[batch].cpu()) for batch in batches(sample, _BATCH)])
    return Drift.fit(spec, sketches, torch.from_numpy(sample % length * _DRIFT_BLOCKS // length))


def calibrate_drift(encoder: Encoder, dataset: Dataset, key: str | None = None) -> Encoder:
    """The same encoder, of any kind, with a drift score for which the dataset's frames are the usual ones."""
    key = dataset.camera(key)
    encoder = encoder.for_camera(dataset.cameras[key])
    encoder.check_camera(dataset.cameras[key], key, str(dataset))
    loader = FrameLoader(dataset, key, encoder.prepare, 0)
    drift = measure_drift(encoder.spec, loader, np.arange(len(dataset)), len(dataset))
    return Encoder(encoder.info, encoder.model, encoder.name, drift).to(encoder.mean.device)
