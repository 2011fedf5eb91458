"""Envs as users write them, and as they go wrong."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from latentpilot.data.envs.examples import Reach
from latentpilot.data.envs.examples.arm import ArmGoal


def pendulum(render_mode=None, zeroed=False):
    env = gym.make("Pendulum-v1", render_mode=render_mode, max_episode_steps=30)
    return gym.wrappers.TransformObservation(env, np.zeros_like, env.observation_space) if zeroed else env


class Counter(gym.Env):
    """Shows its step in the image, reuses its arrays, and pays its action."""

    def __init__(self, length=5, terminates=True):
        self.observation_space = spaces.Dict(
            {"eyes": spaces.Dict({"front": spaces.Box(0, 255, (3, 16, 24), np.uint8)}), "step": spaces.Box(0, 99, (1,))}
        )
        self.action_space = spaces.Box(2, 4, (1,))
        self.length, self.terminates = length, terminates
        self.image, self.count = np.zeros((3, 16, 24), np.uint8), np.zeros(1, np.float32)

    def observe(self):
        self.image[:] = np.arange(24) + self.count.astype(np.uint8)
        return {"eyes": {"front": self.image}, "step": self.count}

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        over = bool(self.count[0] >= self.length)
        return self.observe(), float(action[0]), over and self.terminates, over and not self.terminates, {}


class Chatty(Reach):
    def reset(self, **kwargs):
        print("hello from Python")
        os.write(1, b"hello from C\n")
        return super().reset(**kwargs)


class Unbounded(Reach):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-np.inf, np.inf, (2,))


class Endless(Reach):
    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, False, {}


class Blind(gym.Env):
    observation_space = action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}


class Failing(Reach):
    def __init__(self, how, after=150):
        super().__init__()
        self.how, self.left = how, after

    def step(self, action):
        self.left -= 1
        if self.left < 0:
            {"raise": lambda: 1 / 0, "die": lambda: os._exit(3), "hang": lambda: time.sleep(600)}[self.how]()
        return super().step(action)


class Mixed(Reach):
    """Two cameras, one of them float depth, with sensors and MultiDiscrete actions."""

    def __init__(self):
        super().__init__()
        arm = spaces.Tuple([spaces.Box(0, 5, (32, 32), np.float32), spaces.Discrete(3, start=1)])
        self.observation_space = spaces.Dict({"top": self.observation_space, "arm": arm})
        self.action_space = spaces.MultiDiscrete([3, 3], start=[-1, -1])

    def _draw(self):
        image = super()._draw()
        return {"top": image, "arm": (image[..., 1].astype(np.float32) / 60, 1 + self._steps % 3)}


if "UserReach-v0" not in gym.registry:
    gym.register("UserReach-v0", Reach, kwargs={"size": 24})


class TwoRewards(ArmGoal):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 0.5, *rest


class Lamp(gym.Env):
    """Ten times over, say whether the picture is light or dark."""

    observation_space, action_space = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action == self.lit)
        return self.show(), reward, False, self.steps == 10, {}

    def show(self):
        self.lit = self.np_random.integers(2)
        return np.full((16, 16, 3), 255 * self.lit, np.uint8)
