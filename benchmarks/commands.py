"""What the benchmarks share: the real command, run as users run it, and random play to compare with."""

import json
import subprocess
import sys
import time

import numpy as np

from latentpilot.control.resolve import resolve
from latentpilot.data.envs.make import make_env

COMMAND = [sys.executable, "-m", "latentpilot.cli"]
# Training and the choice of a checkpoint use seeds of 2**30 and more.
FRESH_SEED = 1000


def latentpilot(*words):
    """Run a command and return its JSON, with the whole process's `wall` time in seconds."""
    start = time.perf_counter()
    done = subprocess.run([*COMMAND, *map(str, words), "--json"], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout) | {"wall": time.perf_counter() - start}


def evaluate(agent, episodes, *options):
    return latentpilot("evaluate", agent, "--episodes", episodes, "--seed", FRESH_SEED, *options)


def score(result):
    return f"{result['mean_return']:.1f} ± {result['std_return']:.1f} over {len(result['returns'])} episodes"


def random_play(env_id, episodes):
    """The mean return of uniformly random actions."""
    env, returns = make_env(resolve(env_id).env), np.zeros(episodes)
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset(seed=FRESH_SEED + episode)
        over = False
        while not over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            returns[episode] += reward
            over = terminated or truncated
    env.close()
    return f"random play {returns.mean():.1f} over {episodes} episodes"
