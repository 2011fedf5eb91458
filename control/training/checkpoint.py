"""Whether a checkpoint can be resumed, and reading those of version 1."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from ...ae.encoder import Encoder
from ...ae.preprocess import as_tensor
from ...data.envs.actions import ActionMap
from ...data.envs.pool import EnvPool
from ...data.envs.recipe import TIMEOUTS
from ...data.errors import LatentpilotError
from ...data.schema import Schema
from ..config.settings import Algo, Settings, section_name
from ..replay.replay import Replay, Source, Step

_SPACES = "observation or action space"


def identity(pool: EnvPool, settings: Settings, algo: Algo) -> dict[str, Any]:
    """What a resumed training must share with its checkpoint, beside the encoders, by the names that users know."""
    recipe = {f"env.{key}": value for key, value in msgspec.structs.asdict(pool.recipe).items() if key not in TIMEOUTS}
    name = section_name(algo)
    shaping = "hidden", "activation", "layer_norm", "buffer_size", "reward_scale", "lstm_size"
    parts = {
        **recipe,
        _SPACES: (pool.schema, pool.actions),
        "algorithm": algo,
        "number of workers": len(pool),
        **{f"agent.{field}": getattr(settings.agent, field) for field in ("history", "her", "sde")},
        **{f"{name}.{field}": getattr(getattr(settings, name), field, None) for field in shaping},
    }
    return msgspec.json.decode(msgspec.json.encode(parts))


def _comparable(stored: Any) -> Any:
    """Spaces of any age: newer fields get their defaults. A camera's kinds and bounds are its encoder's matter."""
    schema, actions = msgspec.convert(stored, tuple[Schema, ActionMap])
    cameras = {key: (spec.shape, spec.dtype) for key, spec in schema.cameras.items()}
    return cameras, schema.sensors, schema.rendered, actions


def check_identity(saved: Mapping[str, Any], ours: Mapping[str, Any], folder: Path) -> None:
    for name, value in ours.items():
        if _comparable(saved[name]) != _comparable(value) if name == _SPACES else saved.get(name, value) != value:
            was = f" ({saved[name]}, not {value})" if isinstance(value, str | int | float) else ""
            raise LatentpilotError(
                f"{folder} was trained with another {name}{was}. Resume with the same one, or start again."
            )


def same_encoder(first: Encoder, second: Encoder) -> bool:
    """By what they compute, as an outside network is stored in another form than it was given in."""
    spec = first.spec
    if (spec.hwc, first.latent_dim) != (second.spec.hwc, second.latent_dim):
        return False
    frames = as_tensor(np.random.default_rng(0).uniform(spec.low, spec.high, (2, *spec.hwc)).astype(spec.dtype))
    ours, theirs = ((each(frames) * each.std + each.mean).cpu() for each in (first, second))
    return bool((ours - theirs).abs().max() <= 1e-3 * ours.abs().max())


def load_version_1(saved: Mapping[str, Any], replay: Replay) -> dict[str, Any]:
    """Fill `replay`, whose rows then have no frames, and return the rest in today's form."""
    model = saved["model"]
    if model["replay"]:
        _replay_again(model["replay"], replay)
    # It did not scale small rewards, nor any of an on-policy algorithm's.
    replay.scale.load_state_dict((0.0, 0, 1 / (model["counters"].get("reward_scale") or 1)))
    return {
        "learner": model,
        "refresh": {"stage": saved["stretch"], "judged": replay.count, "frames": None},
        "env": saved["env"],
        "schedule": saved["pace"] | {"stage": saved["stretch"], "finished": saved["finished"]},
        "best": saved["kept"],
        "logs": saved["logs"],
        "random": model["random"],
    }


def _replay_again(state: Mapping[str, Any], replay: Replay) -> None:
    """It was a ring of steps, each with a transition for every env, which pointed into a ring of inputs."""
    inputs, outcomes, links = (torch.Tensor.numpy(table) for table in state["tables"])
    (position, full, _, _, _, demo_steps), held, envs = state["counters"], len(state["first_rows"]), replay.envs
    if not held:
        return
    joined = state["infos"].tobytes() if "infos" in state else b""
    infos = [joined[start:end] for start, end in pairwise(state.get("info_ends", ()))]
    slots = np.arange((position - held) * envs, position * envs).reshape(held, envs) % len(links)
    replay.begin(inputs[links[slots[0], 0]])
    for now, after in zip(slots, [*slots[1:], None], strict=True):
        reached = links[now, 1]
        opening = reached if after is None else links[after, 0]
        ended, (rewards, goes_on) = np.flatnonzero(opening != reached), outcomes[now, -2:].T
        step = inputs[np.r_[reached, opening[ended]]], outcomes[now, :-2], rewards, rewards, goes_on == 0
        replay.add(Step(*step, np.full(envs, Source.AGENT), ended.tolist(), [infos[slot] for slot in now if infos]))
    replay.demos = 0 if full or held < position else demo_steps * envs
