"""Scores of `latentpilot run` within a time budget. It needs the machine to itself."""

import argparse
from pathlib import Path

from commands import evaluate, latentpilot, random_play, score

# The env, its options, and the episodes of random play.
TASKS = {
    "pendulum": ("Pendulum-v1", ["--minutes", 3], 100),
    "cartpole": ("CartPole-v1", ["--algo", "ppo", "--minutes", 10], 100),
    "carracing": ("CarRacing-v3", ["--minutes", 15], 3),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=TASKS)
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()

env, options, random_episodes = TASKS[args.task]
for seed in args.seeds:
    run = latentpilot("run", env, *options, "--seed", seed, "--out", args.out / f"{args.task}-{seed}", "--force")
    cost = f"{run['wall']:.0f} s, {run['env_steps']:,} env steps, {run['eval_steps']:,} more in evaluations"
    print(f"{env} seed {seed}: {score(evaluate(run['agent'], 100))}; {cost}", flush=True)
    print("  the agent's seconds:", ", ".join(f"{name} {x:.3g}" for name, x in run["time_split"].items()))
print(f"{env}: {random_play(env, random_episodes)}")
