"""From a pool and encoders to an algorithm that is ready to learn, after checking that it can."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ...ae.encoder import Encoder
from ...ae.preprocess import as_tensor
from ...data.envs.pool import EnvPool
from ...data.envs.recipe import TIMEOUTS
from ...data.errors import LatentpilotError
from ...data.schema import ACHIEVED, Schema
from ...data.system.budget import Budget
from ...data.system.resources import check_disk, check_memory
from ..agent.goals import goal_reward
from ..config.settings import Algo, Settings
from ..pool_env import PoolVecEnv
from ..sb3.vec_encode import VecEncode
from .algorithms import build_model, replay_settings, section_name
from .hindsight import Hindsight

# No env is faster than this through a pool, so a time budget bounds the replay.
_MOST_DECISIONS_A_SECOND = 2000
# Beside each observation: the outcome and the links. For goals, the episode's bounds and a small info too.
_ROW_BYTES, _GOAL_ROW_BYTES = 48, 120
# Memory: the replay, and a checkpoint that is being read. Disk: a checkpoint, and its successor.
_COPIES_IN_MEMORY, _COPIES_ON_DISK = 2, 2
_OTHER_FILES = 10e6


def check_goals(pool: EnvPool, settings: Settings) -> None:
    schema, env = pool.schema, pool.recipe.id
    if not settings.agent.her:
        return
    if not schema.goals:
        advice = (
            "Behind a rendered frame they must be asked for: --observe achieved_goal --observe desired_goal"
            if schema.rendered
            else f"Its inputs are {', '.join(schema.keys)}."
        )
        raise LatentpilotError(
            f"--her needs achieved_goal and desired_goal, of one shape, among the inputs of {env}. {advice}"
        )
    if ACHIEVED in schema.sensors and not pool.computes_reward:
        raise LatentpilotError(f"--her needs {env} to have compute_reward(achieved_goal, desired_goal, info).")


def build(
    env: PoolVecEnv,
    schema: Schema,
    encoders: Mapping[str, Encoder],
    settings: Settings,
    algo: Algo,
    seed: int,
    device: torch.device,
) -> tuple[VecEncode, BaseAlgorithm]:
    agent = settings.agent
    on_device = {key: encoder.to(device) for key, encoder in copy.deepcopy(dict(encoders)).items()}
    venv = VecEncode(env, on_device, agent.history, schema, goals=False)
    hindsight = None
    if agent.her:
        reward = goal_reward(venv.policy_input, env.pool.goal_rewards)  # pyright: ignore[reportArgumentType]
        size, vectors = venv.policy_input.goal_size, ACHIEVED in schema.sensors
        hindsight = Hindsight(size, reward, agent.her_strategy, agent.her_share, vectors, schema.goal_gap)
    return venv, build_model(venv, settings, algo, seed, device, hindsight)


def check_room(pool: EnvPool, width: int, settings: Settings, algo: Algo, budget: Budget, folder: Path) -> None:
    """Refuse a replay that would outgrow the memory or the disk within this budget."""
    section, rows = replay_settings(settings, algo), 0
    if section:
        rows = min(section.buffer_size, budget.steps / pool.recipe.repeat, _MOST_DECISIONS_A_SECOND * budget.seconds)
    size = math.ceil(rows) * (4 * width + _ROW_BYTES + _GOAL_ROW_BYTES * settings.agent.her)
    advice = f"Make the replay smaller with --set {section_name(algo)}.buffer_size=N." if section else ""
    check_memory(_COPIES_IN_MEMORY * size, f"A replay of {rows:,.0f} decisions, with its checkpoints,", advice)
    check_disk(folder, _COPIES_ON_DISK * size + _OTHER_FILES, "The agent, with its checkpoints,", advice)


def identity(pool: EnvPool, settings: Settings, algo: Algo) -> dict[str, Any]:
    """What a resumed training must share with its checkpoint, beside the encoders, by the names that users know."""
    recipe = {f"env.{key}": value for key, value in msgspec.structs.asdict(pool.recipe).items() if key not in TIMEOUTS}
    name = section_name(algo)
    shaping = "hidden", "activation", "layer_norm", "buffer_size", "reward_scale", "lstm_size"
    parts = {
        **recipe,
        "observation or action space": (pool.schema, pool.actions),
        "algorithm": algo,
        "number of workers": len(pool),
        **{f"agent.{field}": getattr(settings.agent, field) for field in ("history", "her", "sde")},
        **{f"{name}.{field}": getattr(getattr(settings, name), field, None) for field in shaping},
    }
    return msgspec.json.decode(msgspec.json.encode(parts))


def same_encoder(first: Encoder, second: Encoder) -> bool:
    """By what they compute, as an outside network is stored in another form than it was given in."""
    spec = first.spec
    if (spec.hwc, first.latent_dim) != (second.spec.hwc, second.latent_dim):
        return False
    frames = as_tensor(np.random.default_rng(0).uniform(spec.low, spec.high, (2, *spec.hwc)).astype(spec.dtype))
    ours, theirs = ((each(frames) * each.std + each.mean).cpu() for each in (first, second))
    return bool((ours - theirs).abs().max() <= 1e-3 * ours.abs().max())
