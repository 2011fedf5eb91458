"""How well a small network reads known quantities from latents."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from ...data.errors import LatentpilotError

_WIDTH = 128
_STEPS = 700
_BATCH = 128
_RATE = 6e-3
# Only enough to make duplicated or constant latents solvable.
_RIDGE = 1e-6

Table = NDArray[np.float64]


def probe(latents: ArrayLike, targets: ArrayLike, held_out: ArrayLike, seed: int = 0) -> Table:
    """R² of each column of `targets` (n, k), read from `latents` (n, d), on the rows where `held_out` (n,) is true.

    A linear fit comes first and the network learns what that leaves, so a linear relation scores 1.
    NaN marks an unknown target. A column that is unknown or constant on either side of the split scores NaN.
    """
    inputs, wanted, held = np.asarray(latents, float), np.asarray(targets, float), np.asarray(held_out)
    if held.dtype != bool or held.shape != (len(inputs),) or len(wanted) != len(inputs):
        raise LatentpilotError("A probe needs one row of targets and one true or false in held_out for each latent.")
    if held.all() or not held.any():
        raise LatentpilotError("A probe needs some rows to learn from and some that are held out.")
    wanted = np.ma.masked_invalid(wanted.reshape(len(wanted), -1))
    usable = np.logical_and(*(np.ma.ptp(wanted[side], axis=0).filled(0) > 0 for side in (held, ~held)))
    scores = np.full(len(usable), np.nan)
    if usable.any():
        inputs, wanted = _standardised(inputs, ~held), _standardised(wanted[:, usable].filled(np.nan), ~held)
        left = wanted - np.stack([_fit_linear(inputs, column, ~held) for column in wanted.T], 1)
        left -= _fit_network(inputs, left, ~held, seed)
        scores[usable] = 1 - np.nanmean(left[held] ** 2, 0) / np.nanvar(wanted[held], 0)
    return scores


def _standardised(table: Table, train: NDArray[np.bool_]) -> Table:
    mean, std = np.nanmean(table[train], 0), np.nanstd(table[train], 0)
    # Rounding gives a constant column a spread that is not quite 0.
    return (table - mean) / np.where(std > 1e-14 * np.abs(mean), std, np.inf)


def _fit_linear(inputs: Table, column: Table, train: NDArray[np.bool_]) -> Table:
    design = np.column_stack([inputs, np.ones(len(inputs))])
    rows = train & np.isfinite(column)
    known = design[rows]
    gram = known.T @ known + _RIDGE * len(known) * np.eye(design.shape[1])
    return design @ np.linalg.solve(gram, known.T @ column[rows])


def _fit_network(inputs: Table, wanted: Table, train: NDArray[np.bool_], seed: int) -> Table:
    # Each column is learned at unit size, so the network's own error vanishes with what there is to learn.
    scale = np.nanstd(wanted[train], 0) + 1e-12
    x, y = (torch.from_numpy(table[train]).float() for table in (inputs, wanted / scale))
    y, known = y.nan_to_num(), y.isfinite()
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        hidden = nn.Linear(x.shape[1], _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
        network = nn.Sequential(*hidden, nn.Linear(_WIDTH, y.shape[1]))
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
        for step, batch in enumerate(torch.randint(len(x), (_STEPS, _BATCH))):
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
            optimiser.zero_grad()
            ((network(x[batch]) - y[batch]) * known[batch]).square().mean().backward()
            optimiser.step()
    return network(torch.from_numpy(inputs).float()).detach().numpy() * scale


def principal(table: NDArray[np.floating], count: int) -> Table:
    """The rows' coordinates along at most `count` directions of most variance, the largest first."""
    centred = torch.from_numpy(table - table.mean(0)).float()
    left, sizes, _ = torch.svd_lowrank(centred, min(count + 8, *centred.shape), niter=3)
    return (left * sizes)[:, :count].double().numpy()
