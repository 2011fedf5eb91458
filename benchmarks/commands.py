"""What the benchmarks share: the real command, run as users run it, and random play to compare with."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil

from latentpilot.control.config.resolve import resolve
from latentpilot.data.envs.make import make_env

COMMAND = [sys.executable, "-m", "latentpilot.cli"]
# Training and the choice of a checkpoint use seeds of 2**30 and more.
FRESH_SEED = 1000


def latentpilot(*words):
    """Run a command and return its JSON, with the whole process's `wall` and `cpu` time in seconds."""
    start, used = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run([*COMMAND, *map(str, words), "--json"], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout) | {"wall": time.perf_counter() - start, "cpu": sum(os.times()[2:4]) - used}


def peak(*words):
    """Summed resident memory, which counts shared libraries once for every process."""
    process, most, start = psutil.Popen([*COMMAND, *map(str, words)], stdout=subprocess.DEVNULL), 0, time.monotonic()
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            most = max(most, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    assert process.returncode == 0
    return f"{most / 1e6:.0f} MB, {time.monotonic() - start:.1f} s"


def evaluate(agent, episodes, *options):
    return latentpilot("evaluate", agent, "--episodes", episodes, "--seed", FRESH_SEED, *options)


def hold(name, value, floor):
    """Print a figure beside the least that it may be. `regression.py` looks for these lines."""
    print(f"{'HOLDS' if value >= floor else 'MISSED'} {name}: {value:.4g}, floor {floor:g}", flush=True)


def score(result):
    return f"{result['mean_return']:.1f} ± {result['std_return']:.1f} over {len(result['returns'])} episodes"


def play(env_id, episodes, policy=lambda env: env.action_space.sample(), arguments=None):
    """The mean return and the success rate of a policy, by default that of uniformly random actions."""
    env, (returns, successes) = (
        make_env(resolve(env_id, overrides={"env.args": arguments or {}}).env),
        np.zeros((2, episodes)),
    )
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset(seed=FRESH_SEED + episode)
        over = False
        while not over:
            _, reward, terminated, truncated, info = env.step(policy(env))
            returns[episode] += reward
            over, successes[episode] = terminated or truncated, info.get("is_success", False)
    env.close()
    return returns.mean(), successes.mean()


def expert(env):
    """For the Reach envs. It reads the true state."""
    return np.clip((env.unwrapped.target - env.unwrapped.hand) / 0.2, -1, 1)


def random_play(env_id, episodes):
    return f"random play {play(env_id, episodes)[0]:.1f} over {episodes} episodes"
