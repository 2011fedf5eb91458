"""Vector tasks that an algorithm learns in seconds. Episodes both terminate and truncate."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    observation_space = spaces.Box(-1, 1, (5,))
    reach = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.state = self.np_random.uniform(-self.reach, self.reach, 5).astype(np.float32)
        return self.state

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        reward = self.pay(action)
        return self.observe(), reward, self.np_random.random() < 0.1, self.steps == 7, {}


class Echo(Toy):
    """Pays for repeating the first two observed numbers, doubled."""

    action_space = spaces.Box(-2, 2, (2,))
    reach = 0.8

    def pay(self, action):
        return -float(np.abs(action - 2 * self.state[:2]).mean())


class Signs(Toy):
    """Pays 1 if the action's first number is positive exactly when the observation's is."""

    def __init__(self, action_space):
        self.action_space = action_space

    def pay(self, action):
        return float((np.ravel(action)[0] > 0) == (self.state[0] > 0))
