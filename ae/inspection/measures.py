"""What is measured of an encoder: from frames alone, for the verdict, and against what else the dataset recorded."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..training.calibrate import decibels
from .lighting import LIGHTS
from .probe import Table, principal, probe
from .sample import Change, Sample
from .things import Finder, Spots

_REBUILT_FRAMES, _REBUILT_VALUES = 384, 10_000_000
_LIT_FRAMES, _LIT_VALUES = 96, 12_000_000
_USUAL = 0.98
_THUMBNAIL = _PATTERNS = _STRETCH = 16
_PROBED_DIMS = 64
_REDUNDANT = 0.98
# One small network reads them all, so a column with more values than this is cut short.
MAX_VALUES = 128
_MAX_CHOICES = 32


class Thing(NamedTuple):
    """Something that moves. `redrawn` is the share of it that the decoder draws; `located`, R² of its place."""

    spots: Spots
    seen: float
    redrawn: float | None
    located: float | None

    @property
    def kept(self) -> float:
        """Either measure proves that the latent holds it."""
        return max(self.redrawn or 0.0, self.located or 0.0)


class Measures:
    """From frames alone."""

    def __init__(self, sample: Sample, seed: int) -> None:
        subject, finder = sample.subject, Finder(sample)
        self.trained, self.fixed_camera = subject.trained, finder.fixed_camera
        rows = sample.spread(min(_REBUILT_FRAMES, max(8, _REBUILT_VALUES // sample.images(sample.spread(1)).numel())))
        images, rebuilt = sample.compare(rows)
        errors = (rebuilt - images).square().mean((1, 2, 3))
        # Rows of the sample, from the best rebuilt to the worst.
        self.ranked = rows[errors.argsort().numpy()]
        # A few odd frames, such as a game's title screen, would outweigh all the rest.
        usual = (images - images.mean(0)).square().mean((1, 2, 3)).argsort()[: math.ceil(_USUAL * len(rows))]
        # In dB. With no decoder, `psnr` is that of the nearest frames.
        self.psnr = decibels(float(errors[usual].mean()))
        self.mean_image_psnr = decibels(float(images[usual].var(0, correction=0).mean()))
        self.gain = self.psnr - self.mean_image_psnr

        found, things = finder.things(), []
        self.layout, located = _read_back(sample, found, seed)
        for spots, score in zip(found, located, strict=True):
            shares = finder.redrawn(spots, rows, images, rebuilt) if subject.autoencoder else []
            if len(shares) or score is not None:
                redrawn = float(np.mean(shares)) if len(shares) else None
                things.append(Thing(spots, spots.frames / len(sample), redrawn, score))
        self.things: list[Thing] = sorted(things, key=lambda thing: thing.kept)

        correlation = sample.standard.T @ sample.standard / len(sample)
        repeats = np.tril(np.abs(correlation) > _REDUNDANT, -1)
        self.latent_dim, self.dead = len(sample.alive), np.flatnonzero(~sample.alive).tolist()
        # Each redundant dimension, and the earlier one that it repeats.
        self.redundant = {int(dim): int(repeats[dim].argmax()) for dim in np.flatnonzero(repeats.any(1))}
        self.effective_dim = float(np.trace(correlation) ** 2 / max((correlation**2).sum(), 1e-9))

        # How far each change of light moves the latent, in standard deviations.
        self.light: dict[str, float] = {}
        rows = sample.spread(min(_LIT_FRAMES, max(2, _LIT_VALUES // subject.input_size)))
        for name, change in lights(sample).items():
            shift = sample.standardise(subject.encode(sample.indices[rows], change)) - sample.standard[rows]
            self.light[name] = float(np.sqrt((shift**2).sum(1).mean() / max(sample.alive.sum(), 1)))


def _probe_inputs(sample: Sample) -> Table:
    """The latents, narrowed if they are so wide that a probe would learn the sample by heart."""
    width = min(_PROBED_DIMS, len(sample) // 4)
    return sample.standard if sample.alive.sum() <= width else principal(sample.standard, width)


def _read_back(sample: Sample, things: list[Spots], seed: int) -> tuple[float | None, list[float | None]]:
    """R² of the frames' main patterns, and of each thing's place along the axis that is read worse."""
    small = [F.adaptive_avg_pool2d(sample.images(rows), _THUMBNAIL) for rows in sample.subject.batches(sample.rows)]
    patterns, inputs = principal(torch.cat(small).flatten(1).numpy(), _PATTERNS), _probe_inputs(sample)
    # Short stretches are held out, not episodes: a goal that moves once an episode has too few places to learn from.
    held = sample.indices // min(_STRETCH, len(sample) // 8) % 4 == 1
    scores = probe(inputs, patterns, held, seed).clip(0, 1)
    known = np.isfinite(scores)
    layout = float(np.average(scores[known], weights=patterns.var(0)[known])) if known.any() else None
    tracks = [thing.track(len(sample)) for thing in things]
    places = np.fmin.reduce(probe(inputs, np.hstack(tracks), held, seed).reshape(-1, 2), 1) if things else []
    return layout, [None if np.isnan(score) else max(0.0, float(score)) for score in places]


def lights(sample: Sample) -> dict[str, Change]:
    """LIGHTS for images (n, C, h, w), in their colour channels. A camera with none has no changes of light."""
    lit = torch.tensor([kind == "colour" for kind in sample.subject.spec.kinds]).view(-1, 1, 1)

    def relight(name: str, images: Tensor) -> Tensor:
        return torch.from_numpy(LIGHTS[name](images.movedim(1, 3).numpy())).movedim(3, 1).where(lit, images)

    return {name: partial(relight, name) for name in LIGHTS if lit.any()}


# By column and then by value: R² from a frame's latent, and from that with its change to the next frame.
Readings = dict[str, dict[str, tuple[float, float]]]


def read_columns(sample: Sample, seed: int) -> Readings:
    """Actions, rewards and sensors, on held-out episodes. Values that never change there are left out."""
    dataset, readings = sample.subject.dataset, Readings()
    targets = {
        (column, name): values
        for column in dataset.columns
        if column != "terminal"
        for name, values in _values(column, dataset.column(column)[sample.indices]).items()
    }
    if not targets:
        return readings
    inputs, table = _probe_inputs(sample), np.stack(list(targets.values()), 1)
    still, moving = probe(inputs, table, sample.held, seed), np.full(len(targets), np.nan)
    first = np.flatnonzero((np.diff(sample.indices) == 1) & (np.diff(sample.episode) == 0))
    if 0 < sample.held[first].sum() < len(first):
        both = np.hstack([inputs[first], inputs[first + 1] - inputs[first]])
        moving = probe(both, table[first], sample.held[first], seed)
    for (column, name), scores in zip(targets, np.c_[still, moving].clip(0).tolist(), strict=True):
        if not math.isnan(scores[0]):
            readings.setdefault(column, {})[name] = tuple(scores)
    return readings


def _values(column: str, recorded: NDArray[np.generic]) -> dict[str, Table]:
    table = recorded.reshape(len(recorded), -1)[:, :MAX_VALUES].astype(float)
    choices = np.unique(table[np.isfinite(table)])
    if column == "action" and table.shape[1] == 1 and len(choices) <= _MAX_CHOICES and not (choices % 1).any():
        # The numbers of discrete actions have no order.
        return {f"action = {n:.0f}": np.where(np.isnan(table), np.nan, table == n)[:, 0] for n in choices}
    for values in table.T:
        # Infinity is a reading, as of a beam that meets nothing. It counts as just past the furthest other one.
        finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        margin = 0.01 * (np.ptp(finite) or abs(finite[0]) or 1)
        values.clip(finite.min() - margin, finite.max() + margin, out=values)
    return {f"{column}[{index}]" if table.shape[1] > 1 else column: values for index, values in enumerate(table.T)}
