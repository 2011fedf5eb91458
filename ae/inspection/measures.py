"""What can be measured of an encoder from frames alone. The verdict rests on nothing else."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..encoder import Statistics
from ..training.calibrate import decibels
from ..training.loader import Indices
from .lighting import LIGHTS
from .probe import probe
from .sample import Sample, principal
from .things import Finder, Spots, track

_REBUILT_FRAMES = 384
_REBUILT_VALUES = 10_000_000
_USUAL = 0.98
_LIT_FRAMES = 96
_LIT_VALUES = 12_000_000
_THUMBNAIL = 16
_PATTERNS = 16
_STRETCH = 16
_PROBED_DIMS = 64
_REDUNDANT = 0.98


@dataclass(frozen=True)
class Thing:
    """Something that moves. `redrawn` is the share of it that the decoder draws; `located`, R² of its place."""

    seen: float
    redrawn: float | None
    located: float | None
    # Where to look at it: rows of the sample, and (y, x) in each.
    rows: Indices
    places: Indices

    @property
    def kept(self) -> float:
        """Either measure proves that the latent holds it."""
        return max(self.redrawn or 0.0, self.located or 0.0)


@dataclass(frozen=True)
class Measures:
    fixed_camera: bool
    # Rows of the sample, from the best rebuilt to the worst.
    ranked: Indices
    # In dB. With no decoder, `psnr` is that of the nearest frames.
    psnr: float
    mean_image_psnr: float
    # What the encoder scored when it was trained; None for an outside encoder.
    trained: Statistics | None
    # R² of the frames' main patterns, read from the latent.
    layout: float | None
    things: list[Thing]
    latent_dim: int
    dead: list[int]
    # Each redundant dimension, and the earlier one that it repeats.
    redundant: dict[int, int]
    effective_dim: float
    # How far each change of light moves the latent, in standard deviations.
    light: dict[str, float]

    @property
    def gain(self) -> float:
        return self.psnr - self.mean_image_psnr


def measure(sample: Sample, seed: int) -> Measures:
    subject, finder = sample.subject, Finder(sample)
    rows = sample.spread(min(_REBUILT_FRAMES, max(8, _REBUILT_VALUES // sample.images(sample.spread(1)).numel())))
    images, rebuilt = sample.images(rows), sample.draw(sample.latents[rows], rows)
    errors = (rebuilt - images).square().mean((1, 2, 3)).numpy()
    # A few odd frames, such as a game's title screen, would outweigh all the rest.
    usual = (images - images.mean(0)).square().mean((1, 2, 3)).argsort()[: math.ceil(_USUAL * len(rows))]
    found = finder.things()
    layout, located = _read_back(sample, found, seed)
    things = []
    for spots, score in zip(found, located, strict=True):
        shares = finder.redrawn(spots, rows, images, rebuilt) if subject.autoencoder else []
        redrawn = float(np.mean(shares)) if len(shares) else None
        if redrawn is not None or score is not None:
            shown = np.linspace(0, len(spots.row) - 1, 6).astype(int)[1:-1]
            things.append(Thing(spots.frames / len(sample), redrawn, score, spots.row[shown], spots.place[shown]))
    correlation = sample.standard.T @ sample.standard / len(sample)
    repeats = np.tril(np.abs(correlation) > _REDUNDANT, -1)
    return Measures(
        fixed_camera=finder.fixed_camera,
        ranked=rows[errors.argsort()],
        psnr=decibels(float(errors[usual.numpy()].mean())),
        mean_image_psnr=decibels(float(images[usual].var(0, correction=0).mean())),
        trained=subject.trained,
        layout=layout,
        things=sorted(things, key=lambda thing: thing.kept),
        latent_dim=len(sample.alive),
        dead=np.flatnonzero(~sample.alive).tolist(),
        redundant={int(dim): int(repeats[dim].argmax()) for dim in np.flatnonzero(repeats.any(1))},
        effective_dim=float(np.trace(correlation) ** 2 / max((correlation**2).sum(), 1e-9)),
        light=_light(sample),
    )


def probe_inputs(sample: Sample) -> NDArray[np.float64]:
    """The latents, narrowed if they are so wide that a probe would learn the sample by heart."""
    width = min(_PROBED_DIMS, len(sample) // 4)
    return sample.standard if sample.alive.sum() <= width else principal(sample.standard, width)


def _read_back(sample: Sample, things: list[Spots], seed: int) -> tuple[float | None, list[float | None]]:
    """R² of the frames' main patterns, and of each thing's place along the axis that is read worse."""
    rows = np.arange(len(sample))
    small = [F.adaptive_avg_pool2d(sample.images(rows[part]), _THUMBNAIL) for part in sample.subject.batches(len(rows))]
    patterns = principal(torch.cat(small).flatten(1).numpy(), _PATTERNS)
    inputs = probe_inputs(sample)
    # Short stretches are held out, not episodes: a goal that moves once an episode has too few places to learn from.
    held = sample.indices // min(_STRETCH, len(sample) // 8) % 4 == 1
    scores = probe(inputs, patterns, held, seed).clip(0, 1)
    known = np.isfinite(scores)
    layout = float(np.average(scores[known], weights=patterns.var(0)[known])) if known.any() else None
    if not things:
        return layout, []
    places = probe(inputs, np.hstack([track(thing, len(sample)) for thing in things]), held, seed)
    return layout, [
        None if np.isnan(pair).all() else max(0.0, float(np.nanmin(pair))) for pair in places.reshape(-1, 2)
    ]


def relight(name: str, lit: Tensor, images: Tensor) -> Tensor:
    """One of LIGHTS on images (n, C, h, w), in the channels where `lit` is true."""
    changed = torch.from_numpy(LIGHTS[name](images.permute(0, 2, 3, 1).numpy())).permute(0, 3, 1, 2)
    return torch.where(lit.view(-1, 1, 1), changed, images)


def lights(sample: Sample) -> dict[str, partial[Tensor]]:
    """The changes of light for this camera: none, if it has no colour channel."""
    lit = torch.tensor([kind == "colour" for kind in sample.subject.spec.kinds])
    return {name: partial(relight, name, lit) for name in LIGHTS if lit.any()}


def _light(sample: Sample) -> dict[str, float]:
    rows = sample.spread(min(_LIT_FRAMES, max(2, _LIT_VALUES // sample.subject.input_size)))
    moved = {}
    for name, change in lights(sample).items():
        shift = sample.standardise(sample.subject.encode(sample.indices[rows], change)) - sample.standard[rows]
        moved[name] = float(np.sqrt((shift**2).sum(1).mean() / max(sample.alive.sum(), 1)))
    return moved
