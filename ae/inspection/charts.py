"""Charts as PNG bytes. They are drawn without pyplot, which would need a display or take over a notebook's."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .sample import Sample, principal


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def latent_map(sample: Sample) -> bytes:
    """The latents along their two main directions, coloured by episode and by time within it."""
    points = np.pad(principal(sample.standard, 2), ((0, 0), (0, 1)))
    step = sample.indices - np.searchsorted(sample.subject.dataset.episode, sample.episode)
    figure = Figure((10, 4), layout="constrained")
    for place, (name, values, colours) in enumerate((("episode", sample.episode, "turbo"), ("step", step, "viridis"))):
        axes = figure.add_subplot(1, 2, place + 1, xlabel="first principal component", ylabel="second")
        figure.colorbar(axes.scatter(points[:, 0], points[:, 1], 8, values, cmap=colours, linewidths=0), label=name)
    return _png(figure)


def timeline(steps: NDArray[np.int64], latents: NDArray[np.float64], labels: Sequence[str]) -> bytes:
    """One line for each column of `latents` (steps, dimensions)."""
    figure = Figure((9, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="standard deviations")
    for values, name in zip(latents.T, labels, strict=True):
        axes.plot(steps, values, label=name, linewidth=1.2)
    if labels:
        figure.legend(title="dimension", loc="outside right upper")
    return _png(figure)
