"""The simplest example: `latentpilot run latentpilot/Reach-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])


def spot(place: NDArray[Any], size: int) -> NDArray[np.float64]:
    """A picture (size, size) in 0..1 of a soft dot at (x, y) in -1..1."""
    across, down = np.exp(-((np.linspace(-1.2, 1.2, size) - place[:, None]) ** 2) / 0.03)
    return np.outer(down, across)


class Reach(gym.Env[Any, Any]):
    """Steer a green dot onto a red one within 20 steps. Only the image shows where they are.

    The reward is minus their distance, or with `sparse` 1 while they touch.
    """

    def __init__(self, size: int = 32, discrete: bool = False, sparse: bool = False) -> None:
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = spaces.Discrete(len(MOVES)) if discrete else spaces.Box(-1, 1, (2,), np.float32)
        self._size, self._discrete, self._sparse = size, discrete, sparse

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(-1, 1, (2, 2))
        self._steps = 0
        return self._draw(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.hand = np.clip(self.hand + 0.2 * (MOVES[action] if self._discrete else action), -1, 1)
        self._steps += 1
        distance = float(np.linalg.norm(self.hand - self.target))
        success = distance < (0.15 if self._sparse else 0.25)
        reward = float(success) if self._sparse else -distance
        return self._draw(), reward, False, self._steps >= 20, {"is_success": success}

    def _draw(self) -> Any:
        image = np.full((self._size, self._size, 3), 40, np.uint8)
        for channel, place in enumerate((self.target, self.hand)):
            image[..., channel] = 40 + 200 * spot(place, self._size)
        return image
