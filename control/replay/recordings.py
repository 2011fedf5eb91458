"""Puts a dataset into a replay, as the decisions that a policy would have made of it."""

from typing import Any

import numpy as np

from ...data.dataset.reader import Dataset
from ...data.envs.actions import ActionMap
from ...data.envs.recipe import Recipe
from ...data.errors import LatentpilotError
from ...data.schema import Observation, Schema
from .replay import ENCODED_AT_ONCE, Replay, Rows, Source, Step


def sensor_columns(dataset: Dataset, schema: Schema) -> Observation:
    return {key: dataset.column(f"sensors/{key}") for key in schema.sensors}


def camera_names(dataset: Dataset, schema: Schema) -> dict[str, str]:
    # A lone camera's name does not matter: imported frames cannot know what the env calls it.
    alone = len(schema.cameras) == len(dataset.cameras) == 1
    return {key: dataset.camera(None if alone else key) for key in schema.cameras}


def observations(dataset: Dataset, schema: Schema, rows: Rows, sensors: Observation | None = None) -> Observation:
    """These frames as an env would give them. `sensors` spares reading `sensor_columns` again."""
    sensors = sensor_columns(dataset, schema) if sensors is None else sensors
    frames = {key: dataset.frames(rows, name) for key, name in camera_names(dataset, schema).items()}
    return frames | {key: values[rows] for key, values in sensors.items()}


def _decisions(dataset: Dataset, repeat: int) -> Rows:
    """A recording of every step is thinned to the decisions of an agent that repeats actions."""
    recorded = dataset.recipe.repeat if dataset.recipe else 1
    if repeat % recorded:
        raise LatentpilotError(
            f"{dataset} was recorded with env.repeat={recorded}, which cannot make up this run's {repeat}."
        )
    step = np.arange(len(dataset)) - np.searchsorted(dataset.episode, dataset.episode)
    return np.flatnonzero((step % (repeat // recorded) == 0) | (np.diff(dataset.episode, append=-1) != 0))


def check_recording(dataset: Dataset, schema: Schema, actions: ActionMap, recipe: Recipe, with_rewards: bool) -> None:
    """Refuse one that an agent with this schema and these actions cannot learn from."""
    cameras = {name: schema.cameras[key] for key, name in camera_names(dataset, schema).items()}
    for name, spec in cameras.items():
        if not spec.same_frames(dataset.cameras[name]):
            raise LatentpilotError(f'"{name}" in {dataset} is {dataset.cameras[name]}, but {recipe.id} gives {spec}.')
    if with_rewards and "reward" not in dataset.columns:
        raise LatentpilotError(f"{dataset} has no rewards, so it cannot start a replay. Leave ENV out to imitate it.")
    taken = dataset.column("action").reshape(len(dataset), -1)
    if taken.shape[1] != len(actions.low):
        raise LatentpilotError(
            f"{dataset} has actions of {taken.shape[1]} numbers, but the env takes {len(actions.low)}."
        )
    if with_rewards and not (np.isfinite(taken).all(1) & np.isfinite(dataset.column("reward").ravel())).any():
        raise LatentpilotError(f"{dataset} has no actions with rewards.")
    sensor_columns(dataset, schema)
    _decisions(dataset, recipe.repeat)


def prefill(
    replay: Replay,
    dataset: Dataset,
    actions: ActionMap,
    recipe: Recipe,
    source: Source,
    with_rewards: bool = True,
    actions_alone: bool = False,
) -> None:
    """A last action with no frame after it counts only if nothing could follow, or with `actions_alone`."""
    assert replay.policy_input
    schema, rows = replay.policy_input.schema, _decisions(dataset, recipe.repeat)
    sensors, taken = sensor_columns(dataset, schema), dataset.column("action").reshape(len(dataset), -1)[rows]
    rewards = np.add.reduceat(dataset.column("reward").ravel(), rows) if with_rewards else np.zeros(len(rows))
    terminal = dataset.column("terminal").ravel()[rows] == 1 if "terminal" in dataset.columns else rows < 0
    acted, final = np.isfinite(taken).all(1) & np.isfinite(rewards), np.diff(dataset.episode[rows], append=-1) != 0
    # Such a last frame stands in for the one after it. From here on, each row has the step that led to it.
    now = np.repeat(np.arange(len(rows)), 1 + (final & acted & (terminal | actions_alone)))
    before, rows = np.roll(now, 1), rows[now]
    opens = np.diff(dataset.episode[rows], prepend=-1) != 0
    whole = np.ones(len(rows), bool)
    for values in sensors.values():
        whole &= ~np.isnan(values[rows].reshape(len(rows), -1)).any(1)
    known = acted[before] & ~opens & whole & np.roll(whole, 1)
    ends = terminal[now] & (~acted[now] | (now == before)) & (not recipe.endless)
    choices = np.where(acted[:, None], actions.from_env(np.nan_to_num(taken)), 0)[before]
    paid = np.nan_to_num(rewards[before])
    columns: Any = choices, paid.clip(max=recipe.reward_cap or np.inf), paid, ends, np.full(len(rows), source)
    for start in range(0, len(rows), ENCODED_AT_ONCE):
        part = slice(start, start + ENCODED_AT_ONCE)
        step = Step(observations(dataset, schema, rows[part], sensors), *[column[part] for column in columns])
        replay.add_recorded(step, opens[part], known[part])
    if source == Source.DEMONSTRATION:
        replay.demos = replay.added
