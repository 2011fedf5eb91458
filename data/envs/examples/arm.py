"""A planar arm with two joints, a camera and joint sensors."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .reach import spot

_LOW, _HIGH = np.array([-1.5, 0.3]), np.array([1.5, 2.6])
_SIZE = 48
_NEAR = 0.12


def _points(angles: NDArray[Any]) -> NDArray[Any]:
    """The elbow's and the tip's (x, y)."""
    turned = np.cumsum(angles)
    return np.cumsum(0.5 * np.stack([np.cos(turned), np.sin(turned)], 1), 0)


class ArmTarget(gym.Env[Any, Any]):
    """Bring the tip to a red target within 30 steps. Only the camera shows it, and `blank` covers the camera."""

    def __init__(self, blank: bool = False) -> None:
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self._parts: dict[str, spaces.Space[Any]] = {
            "camera": spaces.Box(0, 255, (_SIZE, _SIZE, 3), np.uint8),
            "joint_pos": spaces.Box(-np.pi, np.pi, (2,), np.float64),
            "joint_vel": spaces.Box(-np.inf, np.inf, (2,), np.float64),
        }
        self.observation_space = spaces.Dict(self._parts)
        self._blank, self._shows_target = blank, True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.angles, self.speeds, self._steps = self.np_random.uniform(_LOW, _HIGH), np.zeros(2), 0
        self.target = _points(self.np_random.uniform(_LOW, _HIGH))[1]
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.speeds = 0.5 * self.speeds + 2.5 * np.asarray(action, float)
        self.angles = np.clip(self.angles + 0.05 * self.speeds, _LOW, _HIGH)
        self._steps += 1
        distance = float(np.linalg.norm(_points(self.angles)[1] - self.target))
        info = {"is_success": distance < _NEAR, "effort": float(np.square(action).mean())}
        return self._observe(), -distance, False, self._steps >= 30, info

    def _observe(self) -> dict[str, Any]:
        elbow, tip = _points(self.angles)
        layers = [self._shows_target * spot(self.target, _SIZE), spot(tip, _SIZE), spot(elbow, _SIZE)]
        camera = (30 + 220 * (not self._blank) * np.stack(layers, 2)).astype(np.uint8)
        return {"camera": camera, "joint_pos": self.angles, "joint_vel": self.speeds}


class ArmGoal(ArmTarget):
    """The target is a goal vector, and the reward is sparse, less `penalty` times the effort that `info` reports.

    The camera and the joints lie under "observation", or beside the goals if not `nested`.
    """

    def __init__(self, nested: bool = True, penalty: float = 0.05) -> None:
        super().__init__()
        self._nested, self._penalty, self._shows_target = nested, penalty, False
        goals = dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-1, 1, (2,), np.float64))
        self.observation_space = spaces.Dict(
            {**({"observation": self.observation_space} if nested else self._parts), **goals}
        )

    def compute_reward(self, achieved_goal: NDArray[Any], desired_goal: NDArray[Any], info: dict[str, Any]) -> float:
        """Written for one goal at a time."""
        return -float(np.linalg.norm(achieved_goal - desired_goal) >= _NEAR) - self._penalty * info["effort"]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = super().step(action)
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)
        return observation, reward, terminated, truncated, info

    def _observe(self) -> dict[str, Any]:
        parts = super()._observe()
        goals = {"achieved_goal": _points(self.angles)[1], "desired_goal": self.target.copy()}
        return ({"observation": parts} if self._nested else parts) | goals
