"""Measures an outside encoder's features in a little random play, so that an agent gets them at unit size."""

from collections.abc import Mapping

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from ...data.checks.trial import wander
from ...data.envs.pool import EnvPool, env_seeds
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget
from ..encoder import Encoder, Statistics

_DECISIONS = 1000
# Of the budget's steps and of its seconds, unless that gives fewer frames than say anything.
_SHARE = 0.05
_FEWEST = 16
# As a share of the typical feature's. One that random play hardly stirs must not be blown up when a good agent does.
_FLOOR = 0.5


def standardise(encoders: Mapping[str, Encoder], pool: EnvPool, seed: int, budget: Budget) -> dict[str, Encoder]:
    """The same encoders, with provisional statistics replaced. If there are none, no step is taken."""
    latents = {key: list[NDArray[np.float32]]() for key, e in encoders.items() if e.info.statistics.provisional}
    if not latents:
        return dict(encoders)
    decisions = max(_FEWEST, int(min(_DECISIONS, _SHARE * budget.steps / pool.recipe.repeat)))
    allowed, follows = Budget(seconds=_SHARE * budget.seconds), []
    for moment in wander(pool, env_seeds(seed, "collect", 1)[0], decisions):
        follows.append(not moment.first)
        for key, seen in latents.items():
            seen.append(encoders[key].encode(pool.schema.cameras[key].channels_last(moment.observation[key][None]))[0])
        if len(follows) >= _FEWEST and allowed.over():
            break
    measured = dict(encoders)
    for key in latents:
        encoder = encoders[key]
        # Cameras that share a network share its statistics, so that a goal's latent compares with the scene's.
        table = torch.from_numpy(np.array([latents[k] for k in latents if encoders[k].model is encoder.model]))
        if not table.isfinite().all():
            raise LatentpilotError(f'{encoder.name} gives NaN or infinite features for "{key}" in {pool.recipe.id}.')
        statistics = _statistics(table, torch.tensor(follows[1:]))
        measured[key] = Encoder(
            replace(encoder.info, statistics=statistics), encoder.model, encoder.name, encoder.drift
        )
    return measured


def _statistics(latents: Tensor, follows: Tensor) -> Statistics:
    """Of latents (cameras, frames, latent_dim). `follows` marks the frames that are in their predecessor's episode."""
    std = _floored(latents.std((0, 1)))
    motion = _floored((latents.diff(dim=1) / std)[:, follows].square().mean((0, 1)).sqrt())
    return Statistics(tuple(latents.mean((0, 1)).tolist()), tuple(std.tolist()), tuple(motion.tolist()))


def _floored(sizes: Tensor) -> Tensor:
    typical = float(sizes.square().mean().sqrt())
    return sizes.clamp(min=_FLOOR * typical) if typical > 1e-6 else torch.ones_like(sizes)
