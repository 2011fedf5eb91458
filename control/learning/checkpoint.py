"""An algorithm's whole state as plain data: weights, optimisers, replay, counters and generators."""

from collections.abc import Mapping
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ...ae.snapshot import random_state, set_random_state
from .off_policy import OffPolicy

_COUNTERS = "num_timesteps", "_n_updates", "_episode_num", "_n_calls", "learning_starts", "reward_scale"


def model_state(model: BaseAlgorithm) -> dict[str, Any]:
    return {
        "parameters": model.get_parameters(),
        "log_ent_coef": getattr(model, "log_ent_coef", None),
        "counters": {name: getattr(model, name) for name in _COUNTERS if hasattr(model, name)},
        "replay": model.replay.state() if isinstance(model, OffPolicy) else None,
        "random": random_state(),
        "random_actions": model.action_space.np_random.bit_generator.state,
    }


@torch.no_grad()
def restore_model(model: Any, state: Mapping[str, Any]) -> None:
    model.set_parameters(state["parameters"])
    if state["log_ent_coef"] is not None:
        model.log_ent_coef.copy_(state["log_ent_coef"])
    for name, value in state["counters"].items():
        setattr(model, name, value)
    if state["replay"] is not None:
        model.replay.restore(state["replay"])
    set_random_state(state["random"])
    model.action_space.np_random.bit_generator.state = state["random_actions"]


def is_finite(model: BaseAlgorithm) -> bool:
    """Whether every weight, the critics' too, is still a number."""
    return all(bool(parameter.isfinite().all()) for parameter in model.policy.parameters())
