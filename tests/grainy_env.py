"""An env whose frames hardly compress."""

import gymnasium as gym
import numpy as np

from latentpilot.data.envs.examples import Reach


def grainy():
    rng = np.random.default_rng(0)
    return gym.wrappers.TransformObservation(
        Reach(), lambda frame: frame // 2 + rng.integers(99, size=frame.shape, dtype=np.uint8), None
    )
