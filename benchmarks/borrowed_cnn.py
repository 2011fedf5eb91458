"""Stock PPO on Reach: with a CNN, and then on that CNN's frozen features for half the time. All else is the same."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from commands import FRESH_SEED
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from latentpilot.control import VecEncode
from latentpilot.data.envs.examples import Reach

EPISODES = 500
ENVS, ROLLOUT = 16, 64
SHARED = {"n_steps": ROLLOUT, "batch_size": 128, "n_epochs": 4, "learning_rate": 5e-4, "gamma": 0.8, "device": "cpu"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--rollouts", type=int, default=100, help=f"The CNN's, of {ENVS * ROLLOUT} steps each.")
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()
torch.set_num_threads(1)


def game(count, seed):
    return make_vec_env(Reach, count, seed, env_kwargs={"size": 36, "discrete": True})


def score(act, see=lambda venv: venv):
    """One episode from each fresh seed. All of Reach's episodes have the same length."""
    venv, returns = see(game(EPISODES, FRESH_SEED)), np.zeros(EPISODES)
    observation, over = venv.reset(), [False]
    while not over[0]:
        observation, rewards, over, infos = venv.step(act(observation))
        returns += rewards
    success = np.mean([info["is_success"] for info in infos])
    return f"return {returns.mean():.2f} ± {returns.std() / EPISODES**0.5:.2f} (standard error), success {success:.0%}"


def train(policy, see, seed, used):
    """Train until `used(model, CPU seconds)` is 1, with a score at each quarter. Scoring is off the clock."""
    cpu, wall = time.process_time(), time.perf_counter()
    model = PPO(policy, see(game(ENVS, seed)), policy_kwargs={"net_arch": [64, 64]}, seed=seed, **SHARED)
    for quarter in (0.25, 0.5, 0.75, 1):
        while used(model, time.process_time() - cpu) < quarter:
            model.learn(ENVS * ROLLOUT, reset_num_timesteps=False)
        spent, waited = time.process_time() - cpu, time.perf_counter() - wall
        result = score(lambda observation: model.predict(observation, deterministic=True)[0], see)
        print(f"seed {seed}, {policy}: {model.num_timesteps:,} steps, {spent:.0f} s CPU, {waited:.0f} s wall: {result}")
        cpu, wall = time.process_time() - spent, time.perf_counter() - waited
    return model, spent


def compare(seed):
    path, steps = args.out / f"borrowed-cnn-{seed}.zip", args.rollouts * ENVS * ROLLOUT
    cnn, seconds = train("CnnPolicy", lambda venv: venv, seed, lambda model, _: model.num_timesteps / steps)
    cnn.save(path)
    # A rollout is never cut short, so the last one must fit too.
    allowed = seconds / 2 - seconds / args.rollouts
    train("MlpPolicy", lambda venv: VecEncode(venv, path, history=1), seed, lambda _, spent: spent / allowed)


rng = np.random.default_rng(0)
print(f"random play: {score(lambda observation: rng.integers(5, size=len(observation)))}")
for seed in args.seeds:
    compare(seed)
