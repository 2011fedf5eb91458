"""A task with a later scene that random play never reaches: `latentpilot run latentpilot/Rooms-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .reach import spot

_SIZE, _STEPS, _TOUCHES = 32, 100, 6
# Each room's floor, target and hand.
_COLOURS = np.array([[[40, 40, 40], [240, 40, 40], [40, 240, 40]], [[90, 80, 60], [40, 120, 255], [0, 0, 0]]])


class Rooms(gym.Env[Any, Any]):
    """Touch as many targets as you can in 100 steps, for 1 each. The sixth leads to a room of other colours.

    Each step also earns half of the distance by which it nears the target.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, (_SIZE, _SIZE, 3), np.uint8)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(-1, 1, (2, 2))
        self._steps = self.touches = 0
        return self._draw(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = float(np.linalg.norm(self.hand - self.target))
        self.hand = np.clip(self.hand + 0.2 * action, -1, 1)
        distance = float(np.linalg.norm(self.hand - self.target))
        self._steps += 1
        if touched := distance < 0.2:
            self.touches += 1
            self.target = self.np_random.uniform(-1, 1, 2)
        return self._draw(), touched + 0.5 * (before - distance), False, self._steps >= _STEPS, {}

    def _draw(self) -> Any:
        floor, *colours = _COLOURS[int(self.touches >= _TOUCHES)]
        image = np.broadcast_to(floor, (_SIZE, _SIZE, 3))
        for colour, place in zip(colours, (self.target, self.hand), strict=True):
            image = image + (colour - image) * spot(place, _SIZE)[..., None]
        return image.astype(np.uint8)
