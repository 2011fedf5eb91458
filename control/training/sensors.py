"""Measures sensors before learning, as they come in any unit."""

from typing import Any

import numpy as np

from ...data.envs.explore import explorer_for
from ...data.schema import Schema
from ..agent.numbers import standardised
from ..pool_env import PoolVecEnv

_DECISIONS = 400
_EXPLORER_DECISIONS = 25
_MOST_OF_A_BUDGET = 0.05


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
