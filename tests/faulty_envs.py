"""Envs that are built to have a fault, and healthy ones that only look as if they had."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIDE = 32
Y, X = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]


class Room(gym.Env):
    """A dot that is steered through a room, beside one that drifts. `quirks` are names, joined by "+"."""

    def __init__(self, quirks="", length=30):
        self.quirks, self.length, self.total = set(quirks.split("+")), length, 0
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        camera = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        if self.has("float"):
            camera = spaces.Box(0, 255 if self.has("times_255") else 1, camera.shape, np.float32)
        if self.has("depth"):
            camera = spaces.Box(0, 1, (SIDE, SIDE), np.float32)
        if self.has("small"):
            camera = spaces.Box(0, 255, (SIDE // 2, SIDE // 2, 3), np.uint8)
        parts = {key: camera for key in ("dead_wrist", "desired_goal") if self.has(key)}
        if self.has("empty_mask"):
            parts["empty_mask"] = spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
        if self.has("nan_sensor", "wild_sensor"):
            parts["speed"] = spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = spaces.Dict(front=camera, **parts) if parts else camera

    def has(self, *names):
        return bool(self.quirks.intersection(names))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.has("unseeded") else seed)
        self.steps = 0
        self.dot, self.drifter = self.np_random.uniform(-0.8, 0.8, (2, 2))
        self.opening, self.side = self.scene(), np.sign(self.dot[0])
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.total += 1
        if self.has("raises") and self.steps == 5:
            raise RuntimeError("the motor is unplugged")
        if not self.has("deaf") and not (self.has("late") and self.steps < 120):
            self.dot = np.clip(self.dot + 0.15 * action, -0.8, 0.8)
        self.drifter = (self.drifter + 0.85) % 1.6 - 0.8
        reward = np.nan if self.has("nan_reward") else float(np.linalg.norm(self.dot) < 0.05)
        if self.has("cue"):
            reward = float(self.side * action[0])
        return self.observe(), reward, False, self.steps >= self.length, {}

    def scene(self):
        """(SIDE, SIDE, 3) in 0..1."""
        dot, drifter = (np.exp(-((X - x) ** 2 + (Y - y) ** 2) / 0.02)[..., None] for x, y in (self.dot, self.drifter))
        if self.has("one_dot"):
            return (dot == dot.max()) * np.ones(3)
        room = np.stack([0.5 + 0.3 * X, 0.4 + 0.3 * Y, np.full_like(X, 0.1)], -1)
        if self.has("symmetric"):
            room = (0.2 + 0.2 * (X**2 + Y**2))[..., None] * np.ones(3)
        if self.has("elsewhere"):
            room = (np.sin(9 * X) * np.sin(9 * Y) > 0)[..., None] * np.ones(3)
        return (room + dot - 0.5 * drifter).clip(0, 1)

    def frame(self):
        image = self.opening if self.has("stale") else self.scene()
        if self.has("frozen") or (self.has("freezes") and self.total > 40) or (self.has("title") and self.steps < 120):
            image = np.stack([X, Y, X], -1) / 2 + 0.5
        if self.has("cue"):
            image = (X[..., None] * self.side > 0) * np.ones(3)
        if self.has("black") or (self.has("blacks_out") and self.total) or (self.has("fade") and self.steps < 60):
            image = 0 * image
        if self.has("black_steps") and self.steps:
            image = 0 * image
        if self.has("white"):
            image = 0 * image + 1
        if self.has("noise"):
            image = self.np_random.random(image.shape)
        if self.has("grainy"):
            image = (image + np.random.default_rng().normal(0, 0.04, image.shape)).clip(0, 1)
        image = np.flip(image, [axis for axis, name in enumerate(("upside_down", "mirror", "bgr")) if self.has(name)])
        if self.has("small", "wrong_shape"):
            image = image[::2, ::2]
        if self.has("depth"):
            return (0.986 + 0.014 * image.mean(-1)).astype(np.float32)
        if self.has("float", "wrong_dtype"):
            image = 255 * image if self.has("times_255", "overflow") else 2 * image - 1 if self.has("signed") else image
            return image.astype(np.float64 if self.has("double") else np.float32)
        return (image.round() if self.has("unscaled") else 255 * image).astype(np.uint8)

    def observe(self):
        frame = self.frame()
        if not isinstance(self.observation_space, spaces.Dict):
            return frame
        return {
            "front": frame,
            "dead_wrist": 0 * frame,
            "desired_goal": np.triu(np.full_like(frame, 200)),
            "empty_mask": 0 * frame[..., 0],
            "speed": np.float32([np.nan if self.has("nan_sensor") else 7]),
        }
