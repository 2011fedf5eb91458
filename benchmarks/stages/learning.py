"""The learners, on latents that cost next to nothing."""

import io
from contextlib import redirect_stderr
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot.control import HerReplay
from latentpilot.control.config.resolve import resolve
from latentpilot.control.learners.build import build_learner
from latentpilot.control.replay.replay import Replay, Step
from latentpilot.control.training.collector import Collector
from latentpilot.control.training.loop import Trainer
from latentpilot.control.training.schedule import EvalSchedule
from latentpilot.data import Recipe
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.errors import import_extra
from latentpilot.data.system.budget import Budget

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


class InProcess(Collector):
    """The same vectorised envs as the peers get."""

    def __init__(self, actions, envs, inputs):
        super().__init__()
        self.venv, self.stride = DummyVecEnv([partial(Noise, actions, inputs)] * envs), envs

    @property
    def owed(self):
        return self.stride

    def reset(self):
        return self.venv.reset()

    def send(self, decisions):
        self.sent = decisions

    def receive(self):
        seen, rewards, dones, infos = self.venv.step(self.sent.choices)
        self.steps += self.stride
        if ended := np.flatnonzero(dones).tolist():
            seen = np.array(
                [*(info.get("terminal_observation", row) for info, row in zip(infos, seen, strict=True)), *seen[ended]]
            )
        return Step(seen, self.sent.choices, rewards, rewards, dones & False, self.sent.random, ended)


class Timed(Trainer):
    """The product's loop, some steps at a time. As in any run of minutes, its 200 reports are far apart."""

    evaluate = keep = status = staticmethod(str)

    def learn(self, steps):
        self.schedule = EvalSchedule(Budget(self.collector.steps + steps), self.collector, 1)
        self._reports = np.inf
        with redirect_stderr(io.StringIO()):
            self.run("")
        return self

    def train(self, updates):
        self.learner.update(self.learner.sample(self.replay, updates))


def ours(algo, options, hidden, actions=BOX, envs=1, inputs=INPUTS, **section):
    """With the peers' settings: no LayerNorm, and one-step returns."""
    plain = (
        {} if algo == "ppo" else {"n_steps": 1} | ({"exploration": 1e-6} if algo == "dqn" else {"layer_norm": False})
    )
    settings, mapped = (
        resolve("", overrides={algo: plain | section | {"hidden": hidden}}),
        map_actions(actions, Recipe("")),
    )
    learner = build_learner(settings, algo, inputs, mapped, envs, 0, options.device)
    learner.set_progress(0.01)
    return Timed(InProcess(actions, envs, inputs), Replay(10_000, envs, mapped.axes, inputs), learner, None).learn(512)


def updates(options):
    shapes = [([width] * 2, width, INPUTS) for width in (256, 128, 64)] + [([96] * 3, 200, 23)]
    for name, kind in (("SAC", SAC), ("TD3", TD3)):
        for hidden, batch, inputs in shapes:
            stock = warm(kind, options, hidden, batch, inputs=inputs)
            fast = ours(name.lower(), options, hidden, inputs=inputs, batch_size=batch)
            sides = partial(stock.train, 20, batch), partial(fast.train, 20)
            yield race(f"{name} update, {'×'.join(map(str, hidden))}, batch {batch}", "SB3", *sides, 20, options.rounds)


def against_sbx(options):
    """SBX does best with several updates in one call, so both sides are also timed that way."""
    sbx = import_extra("sbx", "benchmarks", "This comparison")
    for width, envs in ((256, 1), (256, 8), (64, 1)):
        peer = warm(sbx.SAC, options, [width] * 2, width, envs=envs, gradient_steps=envs)
        fast = ours("sac", options, [width] * 2, envs=envs, batch_size=width)
        sides = partial(_until_done, going_on(peer, 64)), partial(fast.learn, 64)
        yield race(f"SAC step with its update, {width}×{width}, {envs} env(s)", "SBX", *sides, 64, options.rounds)


def _until_done(learn):
    """JAX returns before it has finished."""
    model = learn()
    model.predict(model.observation_space.sample())


def on_latents(options):
    for width in (64, 256):
        settings = {"n_steps": 128, "batch_size": 128, "n_epochs": 10}
        fast = ours("ppo", options, [width] * 2, CLASSES, 8)
        sides = going_on(build(PPO, options, [width] * 2, CLASSES, 8, **settings), 1024), partial(fast.learn, 1024)
        yield race(f"PPO step, {width}×{width}, 8 envs", "SB3 `MlpPolicy`", *sides, 1024, options.rounds)
        settings = {"actions": CLASSES, "envs": 4, "train_freq": 1, "gradient_steps": 1, "exploration_fraction": 1e-6}
        fast = ours("dqn", options, [width] * 2, CLASSES, 4, batch_size=64, updates_per_step=0.25)
        sides = going_on(warm(DQN, options, [width] * 2, 64, **settings), 400), partial(fast.learn, 400)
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
