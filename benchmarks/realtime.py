"""`latentpilot run --realtime` on a wall-clock env at 20 Hz: score and late steps. It needs the machine to itself."""

import argparse
import time
from pathlib import Path

from commands import hold, latentpilot, play, score

ENV, HZ = "latentpilot/Puck-v0", 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument("--minutes", type=float, default=3)
parser.add_argument("--episodes", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()


def lateness(result):
    steps, late, stalls = (result["timing"][name] for name in ("steps", "late_steps", "stalls"))
    return f"{late} of {steps:,} steps late ({late / steps:.2%}), {stalls} stalls"


def random_action(env):
    time.sleep(1 / HZ)
    return env.action_space.sample()


for seed in args.seeds:
    options = ["--realtime", "--hz", HZ, "--neutral", "0,0", "--max-change", 0.5, "--minutes", args.minutes]
    run = latentpilot("run", ENV, *options, "--seed", seed, "--out", args.out / f"realtime-{seed}", "--force")
    # A real env takes no seed.
    fresh = latentpilot("evaluate", run["agent"], "--episodes", args.episodes)
    print(f"{ENV} seed {seed}: {score(fresh)}, success {fresh['success_rate']:.0%}")
    print(f"  run: {run['wall']:.0f} s, {lateness(run)}; evaluate: {lateness(fresh)}", flush=True)
    hold("real time, share of steps on time", 1 - run["timing"]["late_steps"] / run["timing"]["steps"], 0.99)
    hold("real time, success", fresh["success_rate"], 0.5)
mean, success = play(ENV, args.episodes, random_action)
print(f"{ENV}: random play {mean:.1f} over {args.episodes} episodes, success {success:.0%}")
