"""A small camera env to try things on, and to copy: `latentpilot run latentpilot.data.envs.examples:Reach`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])


class Reach(gym.Env[NDArray[np.uint8], Any]):
    """Steer a green dot onto a red one within 20 steps. Only the image shows where they are."""

    def __init__(self, size: int = 32, discrete: bool = False) -> None:
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = spaces.Discrete(len(_MOVES)) if discrete else spaces.Box(-1, 1, (2,), np.float32)
        self._discrete = discrete
        self._y, self._x = np.meshgrid(*[np.linspace(-1.2, 1.2, size)] * 2, indexing="ij")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[NDArray[np.uint8], dict[str, Any]]:
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(-1, 1, (2, 2))
        self._steps = 0
        return self._draw(), {}

    def step(self, action: Any) -> tuple[NDArray[np.uint8], float, bool, bool, dict[str, Any]]:
        self.hand = np.clip(self.hand + 0.2 * (_MOVES[action] if self._discrete else action), -1, 1)
        self._steps += 1
        distance = float(np.linalg.norm(self.hand - self.target))
        return self._draw(), -distance, False, self._steps >= 20, {"is_success": distance < 0.25}

    def _draw(self) -> NDArray[np.uint8]:
        image = np.full((*self._x.shape, 3), 40, np.uint8)
        for channel, (x, y) in enumerate((self.target, self.hand)):
            image[..., channel] = 40 + 200 * np.exp(-((self._x - x) ** 2 + (self._y - y) ** 2) / 0.03)
        return image
