"""Reach with a goal and a sparse reward, for `--her`. The camera shows the hand alone."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .reach import Reach, spot


def _picture(place: NDArray[Any], size: int) -> NDArray[np.uint8]:
    return (255 * spot(place, size)).astype(np.uint8)[None]


class ImageGoal(Reach):
    """The observation and both goals are pictures (1, size, size). The goal shows the hand where it should be."""

    def __init__(self, size: int = 64, discrete: bool = False) -> None:
        super().__init__(size, discrete, sparse=True)
        picture = spaces.Box(0, 255, (1, size, size), np.uint8)
        self.observation_space = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), picture))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, touches, terminated, truncated, info = super().step(action)
        return observation, touches - 1, terminated, truncated, info

    def _draw(self) -> Any:
        now = _picture(self.hand, self._size)
        return {"observation": now, "achieved_goal": now.copy(), "desired_goal": _picture(self.target, self._size)}


class StackedGoal(ImageGoal):
    """The observation is the last four pictures (4, size, size), and the goals are positions."""

    def __init__(self, size: int = 64, discrete: bool = False) -> None:
        super().__init__(size, discrete)
        stack, place = spaces.Box(0, 255, (4, size, size), np.uint8), spaces.Box(-1, 1, (2,), np.float64)
        self.observation_space = spaces.Dict({"observation": stack, "achieved_goal": place, "desired_goal": place})

    def compute_reward(self, achieved_goal: NDArray[Any], desired_goal: NDArray[Any], info: Any) -> NDArray[Any]:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.15) - 1.0

    def _draw(self) -> Any:
        now = _picture(self.hand, self._size)
        self._stack = np.concatenate([self._stack[1:], now] if self._steps else [now] * 4)
        return {"observation": self._stack, "achieved_goal": self.hand.copy(), "desired_goal": self.target.copy()}
