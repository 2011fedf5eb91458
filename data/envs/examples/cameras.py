"""Reach, as other cameras see it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from .reach import Reach, spot


class DepthReach(Reach):
    """Float depth in 0..1 from above a sloping table: the hand stands on it, and the target is a dent.

    A share `holes` of the pixels has no reading, and is 0.
    """

    def __init__(self, size: int = 32, holes: float = 0.02) -> None:
        super().__init__(size)
        self.observation_space = spaces.Box(0, 1, (size, size), np.float32)
        self._holes = holes

    def _draw(self) -> Any:
        table = np.linspace(0.6, 0.7, self._size)[:, None]
        depth = table - 0.4 * spot(self.hand, self._size) + 0.25 * spot(self.target, self._size)
        return np.where(self.np_random.random(depth.shape) < self._holes, 0, depth).astype(np.float32)


class TwoChannelReach(Reach):
    """Two float masks, channels first: one of the target, and one of the hand."""

    def __init__(self, size: int = 32) -> None:
        super().__init__(size)
        self.observation_space = spaces.Box(0, 1, (2, size, size), np.float32)

    def _draw(self) -> Any:
        return np.array([spot(self.target, self._size), spot(self.hand, self._size)], np.float32)


class TwoCameraReach(Reach):
    """A grey camera sees the target, and a 16-bit depth camera the hand. A switch may reverse the axes."""

    def __init__(self) -> None:
        super().__init__()
        cameras = {
            "scene": spaces.Box(0, 255, (40, 40), np.uint8),
            "wrist": spaces.Box(0, 2000, (32, 32, 1), np.uint16),
        }
        self.observation_space = spaces.Dict({"cameras": spaces.Dict(cameras), "reversed": spaces.Discrete(2)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._reversed = 0
        super().reset(seed=seed)
        self._reversed = int(self.np_random.integers(2))
        return self._draw(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(-action if self._reversed else action)
        return observation, reward, terminated, truncated, info | {"time_left": 20 - self._steps}

    def _draw(self) -> Any:
        scene, wrist = 40 + 200 * spot(self.target, 40), 1500 - 700 * spot(self.hand, 32)[..., None]
        cameras = {"scene": scene.astype(np.uint8), "wrist": wrist.astype(np.uint16)}
        return {"cameras": cameras, "reversed": self._reversed}
