"""Recorded episodes as a policy would have seen them, and a replay that starts with them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm

from ...data.dataset.reader import Dataset
from ...data.envs.actions import ActionMap
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.schema import Observation, Schema
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import say
from ..agent.policy_input import PolicyInput
from ..config.settings import AgentSettings
from .off_policy import OffPolicy
from .replay import Replay

_BATCH = 128
# Updates on the demonstrations alone, before the first step.
_DEMO_UPDATES = 1000
# Catching up with a run's own recording takes at most this share of the time, and looks at the clock this often.
_RECALL_SHARE, _RECALL_UPDATES = 0.05, 50


class Recorded(NamedTuple):
    """One row per decision. `choices` is NaN where no action was recorded, as at an episode's last frame."""

    rows: NDArray[np.int64]
    inputs: NDArray[np.float32]
    choices: NDArray[np.float32]
    episode: NDArray[np.int64]


def sensor_columns(dataset: Dataset, schema: Schema) -> Observation:
    return {key: dataset.column(f"sensors/{key}") for key in schema.sensors}


def camera_names(dataset: Dataset, schema: Schema) -> dict[str, str]:
    # A lone camera's name does not matter: imported frames cannot know what the env calls it.
    alone = len(schema.cameras) == len(dataset.cameras) == 1
    return {key: dataset.camera(None if alone else key) for key in schema.cameras}


@torch.no_grad()
def watch(dataset: Dataset, policy_input: PolicyInput, actions: ActionMap, repeat: int) -> Recorded:
    """Encode a dataset. A recording of every step is thinned to the decisions of an agent that repeats actions."""
    recorded_repeat = dataset.recipe.repeat if dataset.recipe else 1
    if repeat % recorded_repeat:
        raise LatentpilotError(
            f"{dataset} was recorded with env.repeat={recorded_repeat}, which cannot make up this run's {repeat}."
        )
    names, sensors = camera_names(dataset, policy_input.schema), sensor_columns(dataset, policy_input.schema)
    for key, name in names.items():
        policy_input.encoders[key].check_camera(dataset.cameras[name], name, str(dataset))
    taken = dataset.column("action").reshape(len(dataset), -1)
    if taken.shape[1] != len(actions.low):
        raise LatentpilotError(
            f"{dataset} has actions of {taken.shape[1]} numbers, but the env takes {len(actions.low)}."
        )
    step = np.arange(len(dataset)) - np.searchsorted(dataset.episode, dataset.episode)
    rows = np.flatnonzero((step % (repeat // recorded_repeat) == 0) | (np.diff(dataset.episode, append=-1) != 0))
    known = np.isfinite(taken[rows]).all(1, keepdims=True)
    choices = np.where(known, actions.from_env(np.nan_to_num(taken[rows])), np.nan).astype(np.float32)

    batches = []
    for part in np.split(rows, range(_BATCH, len(rows), _BATCH)):
        frames = {key: dataset.frames(part, name) for key, name in names.items()}
        observation = policy_input.tensors(frames | {key: values[part] for key, values in sensors.items()})
        batches.append(policy_input.see(observation, quickly=True))
    seen = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    episode, index = dataset.episode[rows], np.arange(len(rows))
    opening = np.searchsorted(episode, episode)
    earlier = np.maximum(index[:, None] - np.arange(1, policy_input.history), opening[:, None])
    last_action = torch.from_numpy(np.nan_to_num(np.roll(choices, 1, 0)))
    state = policy_input.latent(seen)[torch.from_numpy(earlier)]
    inputs = policy_input.combine(seen, last_action, state, torch.from_numpy(index == opening))[0].cpu().numpy()
    # A row with a gap in its sensors is of no use.
    choices[~np.isfinite(inputs).all(1)] = np.nan
    return Recorded(rows, inputs, choices, episode)


def fill_replay(replay: Replay, dataset: Dataset, recorded: Recorded, share: float, with_rewards: bool) -> int:
    """Put every recorded transition into an empty replay, and return their number."""
    if with_rewards and "reward" not in dataset.columns:
        raise LatentpilotError(f"{dataset} has no rewards, so it cannot start a replay. Leave ENV out to imitate it.")
    rows, inputs, choices, episode = recorded
    paid = dataset.column("reward").ravel() if with_rewards else np.zeros(len(dataset))
    rewards = np.add.reduceat(paid, rows)
    terminal = dataset.column("terminal").ravel()[rows] == 1 if "terminal" in dataset.columns else rows < 0
    final, acted = np.diff(episode, append=-1) != 0, np.isfinite(choices).all(1) & np.isfinite(rewards)
    # Some formats end on the last action and have no frame after it. That counts only if nothing could follow.
    following = np.arange(len(rows)) + ~final
    stops = np.where(final, terminal, terminal[following] & ~acted[following])
    starts = np.flatnonzero(acted & np.isfinite(inputs[following]).all(1) & (~final | terminal))
    steps = -(-len(starts) // replay.n_envs)
    if not 0 < steps < replay.buffer_size // 2:
        problem = "too many transitions for the replay; raise its buffer_size" if steps else "no actions with rewards"
        raise LatentpilotError(f"{dataset} has {problem}.")
    # The replay has a column for each env, so the recording is dealt into as many runs.
    runs = np.resize(starts, (replay.n_envs, steps))
    ends = stops[runs] | (following[runs] != np.roll(runs, -1, 1)) | final[runs]
    for now, done in zip(runs.T, ends.T, strict=True):
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": not stop} for stop in stops[now]]
        replay.add(inputs[now], inputs[following[now]], choices[now], rewards[now], done, infos)
    replay.favour_contents(share)
    return len(starts)


def study(
    model: BaseAlgorithm, demos: Dataset, inputs: PolicyInput, pool: EnvPool, agent: AgentSettings, budget: Budget
) -> None:
    assert isinstance(model, OffPolicy)
    recorded = watch(demos, inputs, pool.actions, pool.recipe.repeat)
    count = fill_replay(model.replay, demos, recorded, agent.demo_share, with_rewards=not agent.her)
    say(f"The replay starts with {count:,} recorded transitions.")
    model.learning_starts = 0
    model.train(int(min(_DEMO_UPDATES, budget.steps)), model.batch_size)


def recall(model: BaseAlgorithm, frames: Dataset, inputs: PolicyInput, pool: EnvPool, budget: Budget) -> None:
    """Learn from the run's own recording, as from steps that the agent took. They count towards its warm-up."""
    if not isinstance(model, OffPolicy) or not _RECALL_UPDATES <= len(frames) < model.buffer_size // 4:
        return
    recorded = watch(frames, inputs, pool.actions, pool.recipe.repeat)
    count = fill_replay(model.replay, frames, recorded, 0.0, with_rewards=True)
    owed, model.learning_starts = count - model.learning_starts, max(0, model.learning_starts - count)
    owed *= model.gradient_steps / (model.train_freq.frequency * model.n_envs)  # pyright: ignore[reportAttributeAccessIssue]
    allowed = Budget(seconds=_RECALL_SHARE * budget.seconds)
    for _ in range(int(owed / _RECALL_UPDATES)):
        if allowed.seconds_left < 0 or stop_requested():
            break
        model.train(_RECALL_UPDATES, model.batch_size)
