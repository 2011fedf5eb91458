"""What each latent dimension does to the image."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..training.loader import Indices
from .sample import Sample

_ENDS = (0.02, 0.98)
# Bounds the images that are decoded, however wide the latent.
_DECODED = 256


def traverse(sample: Sample, row: int, dim: int, steps: int) -> Tensor:
    """One dimension from low to high: decoded around a frame or, with no decoder, as frames that have those values."""
    shares = np.linspace(*_ENDS, steps)
    if not sample.subject.autoencoder:
        return sample.images(sample.latents[:, dim].argsort()[(shares * len(sample)).astype(int)])
    latents = np.repeat(sample.latents[[row]], steps, 0)
    low, high = np.quantile(sample.latents[:, dim], _ENDS)
    latents[:, dim] = np.linspace(low, high, steps)
    return sample.draw(latents)


def effects(sample: Sample) -> NDArray[np.float64]:
    """How much the image changes (root mean square, on a 0..1 scale) as each dimension crosses its usual range."""
    if not sample.subject.autoencoder:
        # With nothing to decode, take the image's linear trend along the dimension, over four standard deviations.
        rows = sample.spread(_DECODED)
        pixels = sample.images(rows).flatten(1).numpy()
        pixels = pixels[:, :: 1 + pixels.shape[1] // 4096]
        slopes = sample.standard[rows].T @ (pixels - pixels.mean(0)) / len(rows)
        return 4 * np.sqrt((slopes**2).mean(1))
    dims = range(len(sample.alive))
    rows = sample.spread(int(np.clip(_DECODED // (2 * len(dims)), 1, 4)))
    ends = ([traverse(sample, row, dim, 2) for row in rows] for dim in dims)
    return np.sqrt(np.array([[float((high - low).square().mean()) for low, high in pairs] for pairs in ends]).mean(1))


def ranked(effect: NDArray[np.float64]) -> Indices:
    return np.argsort(-effect, kind="stable")


def label(sample: Sample, dim: int) -> str:
    """A dimension's number, and which keypoint's coordinate it is, if any."""
    model = sample.subject.autoencoder
    points = model.keypoints if model else 0
    return f"{dim} ({'xy'[dim // points]}{dim % points})" if dim < 2 * points else str(dim)
