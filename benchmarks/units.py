"""Reach with its rewards in other units. Each return is given in the usual ones."""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from commands import evaluate, hold, latentpilot, play

from latentpilot.data.envs.examples import Reach

ENV = f"{__file__}:scaled"
# Whether its actions are discrete, and its steps.
ALGOS = {"sac": (False, 10_000), "ppo": (True, 60_000)}


def scaled(factor=1.0, discrete=False):
    return gym.wrappers.TransformReward(Reach(discrete=discrete), lambda reward: reward * factor)


def score(algo, factor, seed):
    discrete, steps = ALGOS[algo]
    arguments = "--env-arg", f"factor={factor}", "--env-arg", f"discrete={discrete}"
    with tempfile.TemporaryDirectory() as name:
        latentpilot(
            "run", ENV, *arguments, "--algo", algo, "--steps", steps, "--seed", seed, "--out", Path(name, "run")
        )
        return evaluate(Path(name, "run"), 200, "--env", ENV)["mean_return"] / factor


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algos", nargs="+", choices=ALGOS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    args = parser.parse_args()
    for algo in args.algos:
        chance = play(ENV, 200, arguments={"discrete": ALGOS[algo][0]})[0]
        for seed in args.seeds:
            usual, *others = (score(algo, factor, seed) for factor in (1.0, 1e-6, 1e6))
            print(f"{algo}, seed {seed}: {usual:.3f}; at 1e-6 and 1e6 {np.round(others, 3)}; random play {chance:.1f}")
            hold(f"{algo} in other units, share of its return", 1 - max(abs(x / usual - 1) for x in others), 0.9)
