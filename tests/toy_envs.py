"""Vector tasks that an algorithm learns in seconds. Episodes both terminate and truncate."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from latentpilot.control.config.resolve import resolve
from latentpilot.control.config.settings import section_name
from latentpilot.control.learners.build import build_learner, replay_settings
from latentpilot.control.replay.replay import Replay, Step
from latentpilot.control.training.collector import Collector
from latentpilot.control.training.loop import Trainer
from latentpilot.control.training.schedule import EvalSchedule
from latentpilot.data import Recipe
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.system.budget import Budget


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


class ToyCollector(Collector):
    """Envs in this process."""

    def __init__(self, make, count):
        super().__init__()
        self.envs, self.stride, self.resets = [make() for _ in range(count)], count, 0
        self.actions = map_actions(self.envs[0].action_space, Recipe(""))

    @property
    def owed(self):
        return len(self.envs)

    def reset(self):
        self.resets += 1
        return np.array([env.reset(seed=100 * self.resets + index)[0] for index, env in enumerate(self.envs)])

    def send(self, decisions):
        self.sent = decisions

    def receive(self):
        results = [env.step(self.actions.to_env(x)) for env, x in zip(self.envs, self.sent.choices, strict=True)]
        seen, rewards, terminated, truncated, _ = map(np.array, zip(*results, strict=True))
        ended = np.flatnonzero(terminated | truncated).tolist()
        seen = np.array([*seen, *(self.envs[index].reset()[0] for index in ended)])
        self.steps += len(self.envs)
        return Step(seen, self.sent.choices, rewards, rewards, terminated, 1 - self.sent.random, ended)


class ToyTrainer(Trainer):
    """The product's loop, on a vector task. `section` holds the algorithm's own settings."""

    def __init__(self, make, algo, envs=2, seed=0, device="cpu", stock=False, agent=None, hindsight=None, **section):
        small = {"hidden": [32, 24]}
        if replay_settings(resolve(""), algo):
            small |= {"batch_size": 32, "learning_starts": 60, "buffer_size": 5000}
        agent = {"final_rate": 1} | (agent or {})
        self.settings = resolve("", overrides={section_name(algo): small | section, "agent": agent})
        collector = ToyCollector(make, envs)
        shape = self.settings, algo, 5, collector.actions, envs, seed, torch.device(device)
        learner = build_learner(*shape, {} if stock else None)
        replay = Replay(section.get("buffer_size", 5000), envs, collector.actions.axes, 5, None, hindsight, seed)
        super().__init__(collector, replay, learner, None)

    def learn(self, steps, stages=1):
        self.schedule = EvalSchedule(Budget(self.collector.steps + steps), self.collector, stages)
        self._reports = 0
        self.run("toy")
        return self

    def evaluate(self):
        return []

    def keep(self):
        raise AssertionError

    def status(self):
        return ""


STATES = np.random.default_rng(0).uniform(-1, 1, (200, 5)).astype(np.float32)


def accuracy(predict):
    """On `Signs`."""
    actions = predict(STATES, deterministic=True)[0].reshape(len(STATES), -1)
    return ((actions[:, 0] > 0) == (STATES[:, 0] > 0)).mean()
