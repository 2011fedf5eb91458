"""Pendulum runs that are unbroken, beside one that is killed halfway and resumed."""

import argparse
import csv
import shutil
import subprocess
import time
from pathlib import Path

from commands import COMMAND, evaluate, latentpilot, score

STEPS = 40_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()


def curve(folder):
    """(env steps, mean training return) so far."""
    path = folder / "agent" / "progress.csv"
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return [
        (int(row["time/env_steps"]), float(row["rollout/ep_rew_mean"]))
        for row in rows
        if row.get("rollout/ep_rew_mean")
    ]


def report(name, folder):
    points = " ".join(f"{value:.0f}" for _, value in curve(folder)[::10])
    print(f"{name}: {score(evaluate(folder, 100))}\n  training return: {points}", flush=True)


def options(seed, folder):
    return ["run", "Pendulum-v1", "--steps", STEPS, "--set", "run.ae_steps=700", "--seed", seed, "--out", folder]


folder = args.out / "resume-killed"
shutil.rmtree(folder, ignore_errors=True)
with subprocess.Popen([*COMMAND, *map(str, options(args.seeds[0], folder))]) as process:
    while process.poll() is None and not any(steps > 0.45 * STEPS for steps, _ in curve(folder)):
        time.sleep(1)
    process.kill()
killed = curve(folder)[-1][0]
latentpilot("run", "Pendulum-v1", "--out", folder, "--resume")
report(f"seed {args.seeds[0]}, killed after {killed:,} of the agent's steps", folder)
for seed in args.seeds:
    latentpilot(*options(seed, args.out / f"resume-{seed}"), "--force")
    report(f"seed {seed}, unbroken", args.out / f"resume-{seed}")
