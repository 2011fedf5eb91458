"""The learners, on latents that cost next to nothing."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot.control import HerReplay
from latentpilot.control.learning.fast import FastDQN, FastSAC, FastTD3
from latentpilot.control.learning.ppo import FastPPO
from latentpilot.data.errors import import_extra

from .timing import race

BOX, CLASSES = spaces.Box(-1, 1, (2,)), spaces.Discrete(6)
INPUTS = 66


class Noise(gym.Env):
    def __init__(self, action_space, inputs):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (inputs,)), action_space
        self.latents = np.random.default_rng(0).standard_normal((51, inputs), np.float32)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(self.latents[self.steps, 0]), False, self.steps == 50, {}

    def observe(self):
        return self.latents[self.steps]


class GoalNoise(Noise):
    def __init__(self, action_space, inputs):
        super().__init__(action_space, inputs)
        goal = spaces.Box(-np.inf, np.inf, (32,))
        self.observation_space = spaces.Dict(observation=self.observation_space, achieved_goal=goal, desired_goal=goal)

    def observe(self):
        now = self.latents[self.steps]
        return {"observation": now, "achieved_goal": now[:32], "desired_goal": self.latents[-1, :32]}

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)


def build(kind, options, hidden, actions=BOX, envs=1, inputs=INPUTS, **settings):
    venv = DummyVecEnv([partial(Noise, actions, inputs)] * envs)
    model = kind("MlpPolicy", venv, seed=0, device=options.device, policy_kwargs={"net_arch": hidden}, **settings)
    model.set_logger(Logger(None, []))
    return model


def warm(kind, options, hidden, batch, **settings):
    return build(kind, options, hidden, batch_size=batch, buffer_size=10_000, learning_starts=500, **settings).learn(
        508
    )


def going_on(model, steps):
    return partial(model.learn, steps, reset_num_timesteps=False)


def updates(options):
    shapes = [([width] * 2, width, INPUTS) for width in (256, 128, 64)] + [([96] * 3, 200, 23)]
    for name, kinds in (("SAC", (SAC, FastSAC)), ("TD3", (TD3, FastTD3))):
        for hidden, batch, inputs in shapes:
            sides = (partial(warm(kind, options, hidden, batch, inputs=inputs).train, 20, batch) for kind in kinds)
            yield race(f"{name} update, {'×'.join(map(str, hidden))}, batch {batch}", "SB3", *sides, 20, options.rounds)


def against_sbx(options):
    """SBX does best with several updates in one call, so both sides are also timed that way."""
    sbx = import_extra("sbx", "benchmarks", "This comparison")
    for width, envs in ((256, 1), (256, 8), (64, 1)):
        models = (
            warm(kind, options, [width] * 2, width, envs=envs, gradient_steps=envs) for kind in (sbx.SAC, FastSAC)
        )
        sides = (partial(_until_done, going_on(model, 64)) for model in models)
        yield race(f"SAC step with its update, {width}×{width}, {envs} env(s)", "SBX", *sides, 64, options.rounds)


def _until_done(learn):
    """JAX returns before it has finished."""
    model = learn()
    model.predict(model.observation_space.sample())


def on_latents(options):
    for width in (64, 256):
        settings = {"n_steps": 128, "batch_size": 128, "n_epochs": 10}
        sides = (going_on(build(kind, options, [width] * 2, CLASSES, 8, **settings), 1024) for kind in (PPO, FastPPO))
        yield race(f"PPO step, {width}×{width}, 8 envs", "SB3 `MlpPolicy`", *sides, 1024, options.rounds)
        settings = {"actions": CLASSES, "envs": 4, "train_freq": 1, "gradient_steps": 1, "exploration_fraction": 1e-6}
        sides = (going_on(warm(kind, options, [width] * 2, 64, **settings), 400) for kind in (DQN, FastDQN))
        yield race(f"DQN step, {width}×{width}, 4 envs", "SB3 `MlpPolicy`", *sides, 400, options.rounds)


def hindsight(options):
    def sampler(buffer, held):
        venv = DummyVecEnv([partial(GoalNoise, BOX, INPUTS)] * 50)
        settings = {"replay_buffer_kwargs": {"copy_info_dict": False}, "buffer_size": held, "learning_starts": 2 * held}
        replay = SAC("MultiInputPolicy", venv, replay_buffer_class=buffer, device=options.device, **settings)
        sample = replay.learn(held).replay_buffer.sample
        return lambda: [sample(256) for _ in range(50)]

    for held in (5000, 100_000):
        sides = (sampler(buffer, held) for buffer in (HerReplayBuffer, HerReplay))
        yield race(f"HER batch of 256, from {held:,}", "SB3 `HerReplayBuffer`", *sides, 50, options.rounds, [1])
