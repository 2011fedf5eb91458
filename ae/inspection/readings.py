"""How well recorded actions, rewards and sensors can be read from the latent. The verdict never uses this."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .measures import probe_inputs
from .probe import probe
from .sample import Sample

# One small network reads them all, so a column with more values than this is cut short.
MAX_VALUES = 128
_MAX_CHOICES = 32


@dataclass(frozen=True)
class Reading:
    """R² of one value, from a frame's latent, and from that with its change to the next frame."""

    column: str
    name: str
    still: float
    moving: float


def _values(column: str, table: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    choices = np.unique(table[np.isfinite(table)])
    if column == "action" and table.shape[1] == 1 and len(choices) <= _MAX_CHOICES and not (choices % 1).any():
        # The numbers of discrete actions have no order.
        return {
            f"action = {choice:.0f}": np.where(np.isnan(table), np.nan, table == choice)[:, 0] for choice in choices
        }
    if table.shape[1] == 1:
        return {column: table[:, 0]}
    return {f"{column}[{index}]": values for index, values in enumerate(table.T[:MAX_VALUES])}


def read_columns(sample: Sample, seed: int) -> list[Reading]:
    """Scored on held-out episodes. Values that never change there are left out."""
    dataset = sample.subject.dataset
    targets = {
        (column, name): values
        for column in dataset.columns
        if column != "terminal"
        for name, values in _values(
            column, dataset.column(column)[sample.indices].reshape(len(sample), -1).astype(float)
        ).items()
    }
    first = np.flatnonzero((np.diff(sample.indices) == 1) & (np.diff(sample.episode) == 0))
    if not targets:
        return []
    inputs, table = probe_inputs(sample), np.stack(list(targets.values()), 1)
    still = probe(inputs, table, sample.held, seed)
    moving = np.full_like(still, np.nan)
    if 0 < sample.held[first].sum() < len(first):
        both = np.hstack([inputs[first], inputs[first + 1] - inputs[first]])
        moving = probe(both, table[first], sample.held[first], seed)
    scores = zip(targets, still.clip(0).tolist(), moving.clip(0).tolist(), strict=True)
    return [Reading(*names, *pair) for names, *pair in scores if not np.isnan(pair[0])]
