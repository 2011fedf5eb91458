"""Measures sensors before learning, as they come in any unit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...data.explore import explorer_for
from ...data.schema import GOALS, Schema
from ..pool_env import PoolVecEnv

_DECISIONS = 400
_EXPLORER_DECISIONS = 25
_MOST_OF_A_BUDGET = 0.05


def standardised(schema: Schema, readings: Mapping[str, NDArray[Any]]) -> Schema:
    """Give each sensor its mean and spread. The two goals share theirs, as one may stand in for the other."""
    sensors = dict(schema.sensors)
    for key, sensor in sensors.items():
        if sensor.first_class is None and sensor.size:
            keys = GOALS if schema.goals and key in GOALS else [key]
            rows = np.concatenate([readings[each].reshape(-1, sensor.size) for each in keys]).astype(float)
            mean, std = np.nanmean(rows, 0), np.nanstd(rows, 0)
            # Whole numbers are counts, flags or cells, and keep their spacing. So does what has hardly moved.
            whole = (np.nan_to_num(rows) % 1 == 0).all(0)
            std = np.where(whole, np.maximum(std, 1), np.where(std > 1e-5 * (1 + np.abs(mean)), std, 1))
            sensors[key] = replace(sensor, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
    return replace(schema, sensors=sensors)


def measure_sensors(env: PoolVecEnv, seed: int, most_steps: float) -> Schema:
    """Play at random for a moment, if there is anything to measure."""
    pool = env.pool
    if all(sensor.first_class is not None for sensor in pool.schema.sensors.values()):
        return pool.schema
    explorers = [explorer_for(pool.actions, pool.recipe, seed + index) for index in range(len(pool))]
    decisions = min(_DECISIONS, _MOST_OF_A_BUDGET * most_steps / pool.recipe.repeat)
    readings, observation = {key: [] for key in pool.schema.sensors}, env.reset()
    for count in range(max(2, int(decisions / len(pool)))):
        for explorer in explorers if count % _EXPLORER_DECISIONS == 0 else ():
            explorer.reset()
        for key, rows in readings.items():
            rows.append(observation[key])
        observation: Any = env.step(np.array([explorer.act({}) for explorer in explorers]))[0]
    return standardised(pool.schema, {key: np.concatenate(rows) for key, rows in readings.items()})
