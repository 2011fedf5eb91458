"""An env that behaves like a robot: `latentpilot run latentpilot/Puck-v0 --realtime --hz 20 --neutral 0,0`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from filelock import FileLock, Timeout
from gymnasium import spaces

from .reach import spot

# At full action, the puck crosses the table in a second.
_SPEED = 2.0


class Puck(gym.Env[Any, Any]):
    """Bring a puck to the middle of a table within 40 steps. The reward is minus its distance from there.

    The action is its velocity. It moves by the wall clock, stepped or not, until another action replaces that one.
    Like a device, a `port` can be open only once on a machine.
    """

    def __init__(self, port: str = "0", size: int = 32) -> None:
        self._port = FileLock(Path(tempfile.gettempdir(), f"latentpilot-puck-{port}.lock"), thread_local=False)
        try:
            self._port.acquire(blocking=False)
        except Timeout:
            raise RuntimeError(f"Port {port} is in use: there is only one puck. Run it with --realtime.") from None
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self._size, self.velocity = size, np.zeros(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self._time, self._steps = self.np_random.uniform(-1, 1, 2), time.monotonic(), 0
        return self._photograph(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before, self._time = self._time, time.monotonic()
        self.place = np.clip(self.place + self.velocity * (self._time - before), -1, 1)
        self.velocity = _SPEED * np.clip(action, -1, 1)
        self._steps += 1
        distance = float(np.linalg.norm(self.place))
        return self._photograph(), -distance, False, self._steps >= 40, {"is_success": distance < 0.2}

    def close(self) -> None:
        self._port.release()

    def _photograph(self) -> Any:
        image = self.np_random.uniform(38, 43, (self._size, self._size, 3))
        image[..., 0] += 90 * spot(np.zeros(2), self._size)
        # Up in the picture is the positive direction.
        image[..., 1] += 200 * spot(self.place, self._size)[::-1]
        return image.astype(np.uint8)
