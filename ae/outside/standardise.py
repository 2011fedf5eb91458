"""Measures an outside encoder's features, in random play or a dataset, so that an agent gets them at unit size."""

from collections.abc import Mapping

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from ...data.checks.trial import wander
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool, env_seeds
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget
from ..encoder import Encoder, Statistics, batches

_FRAMES = 1000
_READ = 32
# Of the budget's steps and of its seconds, unless that gives fewer frames than say anything.
_SHARE = 0.05
_FEWEST = 16
# As a share of the typical feature's. One that random play hardly stirs must not be blown up when a good agent does.
_FLOOR = 0.5


def standardise(encoders: Mapping[str, Encoder], pool: EnvPool, seed: int, budget: Budget) -> dict[str, Encoder]:
    """The same encoders, with provisional statistics replaced by those of random play. With none, no step is taken."""
    latents = {key: list[NDArray[np.float32]]() for key, e in encoders.items() if e.info.statistics.provisional}
    if not latents:
        return dict(encoders)
    decisions = max(_FEWEST, int(min(_FRAMES, _SHARE * budget.steps / pool.recipe.repeat)))
    allowed, follows = Budget(seconds=_SHARE * budget.seconds), []
    for moment in wander(pool, env_seeds(seed, "collect", 1)[0], decisions):
        follows.append(not moment.first)
        for key, seen in latents.items():
            seen.append(encoders[key].encode(pool.schema.cameras[key].channels_last(moment.observation[key][None])))
        if len(follows) >= _FEWEST and allowed.over():
            break
    return _measured(encoders, latents, torch.tensor(follows[1:]), pool.recipe.id)


def standardise_on(encoders: Mapping[str, Encoder], dataset: Dataset, names: Mapping[str, str]) -> dict[str, Encoder]:
    """As `standardise`, from a dataset's frames. `names` gives each encoder's camera there."""
    # Pairs of neighbours, which show the motion, from all over the dataset.
    starts = np.linspace(0, len(dataset) - 1, _FRAMES // 2).astype(int)
    rows = np.union1d(starts, np.minimum(starts + 1, len(dataset) - 1))
    latents = {
        key: [encoder.encode(dataset.frames(part, names[key])) for part in batches(rows, _READ)]
        for key, encoder in encoders.items()
        if encoder.info.statistics.provisional
    }
    follows = (np.diff(rows) == 1) & (np.diff(dataset.episode[rows]) == 0)
    return _measured(encoders, latents, torch.from_numpy(follows), str(dataset))


def _measured(
    encoders: Mapping[str, Encoder], latents: Mapping[str, list[NDArray[np.float32]]], follows: Tensor, source: str
) -> dict[str, Encoder]:
    """`follows` marks the frames, after the first, that come next after their predecessor in its episode."""
    measured = dict(encoders)
    for key in latents:
        encoder = encoders[key]
        # Cameras that share a network share its statistics, so that a goal's latent compares with the scene's.
        shared = [np.concatenate(latents[k]) for k in latents if encoders[k].model is encoder.model]
        table = torch.from_numpy(np.array(shared))
        if not table.isfinite().all():
            raise LatentpilotError(f'{encoder.name} gives NaN or infinite features for "{key}" in {source}.')
        std = _floored(table.std((0, 1)))
        motion = _floored((table.diff(dim=1) / std)[:, follows].square().mean((0, 1)).sqrt())
        statistics = Statistics(tuple(table.mean((0, 1)).tolist()), tuple(std.tolist()), tuple(motion.tolist()))
        info = replace(encoder.info, statistics=statistics)
        measured[key] = Encoder(info, encoder.model, encoder.name, encoder.drift)
    return measured


def _floored(sizes: Tensor) -> Tensor:
    typical = float(sizes.square().mean().sqrt())
    return sizes.clamp(min=_FLOOR * typical) if typical > 1e-6 else torch.ones_like(sizes)
