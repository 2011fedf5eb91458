"""Time our SAC and PPO beside Stable-Baselines3's, interleaved in one run.

python benchmarks/updates.py --device cpu --threads 1
"""

import argparse
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot.control.learning.fast import FastSAC
from latentpilot.control.learning.ppo import FastPPO

UPDATES = 10


class Noise(gym.Env):
    """Latents that cost next to nothing, so that the learner is what is timed."""

    def __init__(self, width, action_space):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (width,)), action_space
        self.latents = np.random.default_rng(0).standard_normal((201, width), np.float32)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.latents[0], {}

    def step(self, action):
        self.steps += 1
        return self.latents[self.steps], float(self.latents[self.steps, 0]), False, self.steps == 200, {}


def build(kind, options, width, action_space, n_envs, **settings):
    venv = DummyVecEnv([partial(Noise, options.inputs, action_space)] * n_envs)
    settings = {"batch_size": width, "policy_kwargs": {"net_arch": [width, width]}, **settings}
    model = kind("MlpPolicy", venv, seed=0, device=options.device, **settings)
    model.set_logger(Logger(None, []))
    return model


def sac_cases(options, width):
    def warm(kind, **settings):
        box = spaces.Box(-1, 1, (2,))
        return build(kind, options, width, box, 1, buffer_size=10_000, learning_starts=1000, **settings).learn(1005)

    def updates(*models):
        return [partial(model.train, UPDATES, width) for model in models]

    plain = warm(SAC), warm(FastSAC)
    yield "SAC update", UPDATES, *updates(*plain)
    normed = warm(FastSAC, layer_norm=True, n_steps=3)
    peer = warm(lambda _, *args, **kwargs: SAC(normed.policy_class, *args, **kwargs), n_steps=3)
    yield "SAC update, layer norm, 3-step", UPDATES, *updates(peer, normed)
    yield "SAC env step and update", 20, *(partial(model.learn, 20, reset_num_timesteps=False) for model in plain)


def ppo_cases(options, width):
    settings = {"n_steps": width // 2, "n_epochs": 4}
    models = [build(kind, options, width, spaces.Discrete(6), 8, **settings).learn(1) for kind in (PPO, FastPPO)]
    yield "PPO minibatch", 16, *(model.train for model in models)
    rollouts = (partial(model.learn, 1, reset_num_timesteps=False) for model in models)
    yield "PPO step of 8 envs, with updates", settings["n_steps"], *rollouts


def milliseconds(work, device):
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256], help="hidden width and batch size")
    parser.add_argument("--inputs", type=int, default=66, help="observation width")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("ignore", "You are trying to run PPO on the GPU")

    hardware = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU"
    print(f"{hardware}, {options.threads} thread(s), torch {torch.__version__}; medians of {options.rounds} rounds")
    print(f"{'work':<34}{'width':>6}{'SB3 ms':>9}{'ours ms':>9}{'ratio':>8}  (least to most)")
    for cases in (sac_cases, ppo_cases):
        for width in options.widths:
            for name, count, *pair in cases(options, width):
                rounds = [[milliseconds(work, options.device) for work in pair] for _ in range(options.rounds + 1)]
                times = np.array(rounds[1:]) / count
                (stock, ours), ratios = np.median(times, 0), times[:, 0] / times[:, 1]
                spread = f"({ratios.min():.1f} to {ratios.max():.1f})"
                print(f"{name:<34}{width:>6}{stock:>9.3f}{ours:>9.3f}{np.median(ratios):>7.1f}x  {spread}", flush=True)


if __name__ == "__main__":
    main()
