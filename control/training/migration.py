"""Reads a checkpoint of version 1."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..replay.replay import Replay, Source, Step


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
