"""A robot as ROS would publish it."""

import numpy as np
from gymnasium import spaces

from latentpilot.data.envs.examples.cameras import DepthReach


class Topics(DepthReach):
    """Depth with dropouts, a mask, a beam that may hit nothing, a clock and text. It gives a list for its `Tuple`."""

    def __init__(self):
        super().__init__()
        parts = {
            "/camera/depth": self.observation_space,
            "/camera/depth/mask": spaces.Box(0, 1, (32, 32, 1), np.uint8),
            "/clock": spaces.Box(0, np.inf, (1,), np.float64),
            "/scan": spaces.Tuple([spaces.Box(0, np.inf, (1,)), spaces.Text(9)]),
        }
        self.observation_space = spaces.Dict(parts)

    def _draw(self):
        depth, beam = super()._draw(), 1e-9 * (2 + self.hand[0]) if self.hand[0] < 0.3 else np.inf
        mask = np.uint8(depth > 0.75)[..., None]
        sensors = {"/scan": [np.float32([beam]), "go"], "/clock": np.array([1.7e9 + self._steps / 10])}
        return {"/camera/depth": depth, "/camera/depth/mask": mask} | sensors
