"""A wrapper for users' own scripts, as Stable-Baselines3 cannot vectorise nested observations."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from ..schema import IMAGE, leaves


class FlatKeys(gym.ObservationWrapper[dict[str, Any], Any, Any]):
    """Turns nested `Dict` and `Tuple` observations into one `Dict`, with keys joined by "/" and in the same order."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = spaces.Dict(list(leaves(env.observation_space, IMAGE)))

    def observation(self, observation: Any) -> dict[str, Any]:
        return dict(leaves(observation, IMAGE))
