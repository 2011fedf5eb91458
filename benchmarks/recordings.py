"""Learning from recordings: demonstrations on a sparse task, and imitating a CarRacing agent and a real driver."""

import argparse
import os
from pathlib import Path

import numpy as np
from commands import evaluate, expert, hold, latentpilot, play, score

from latentpilot.data.envs.examples import Reach

SPARSE = "latentpilot/ReachSparse-v0"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["demos", "laps", "tub"])
parser.add_argument("--agent", type=Path, help="for laps: a trained CarRacing agent")
parser.add_argument("--data", type=Path, default=os.environ.get("LATENTPILOT_DATA", "../shared/data"))
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()


def demos(folder, common):
    """A script that reads the true positions stands in for a person. Both sides share one encoder and all settings."""
    latentpilot("collect", SPARSE, "--frames", 1000, "--out", folder / "frames", *common)
    encoder = folder / "encoder.safetensors"
    latentpilot("train-ae", folder / "frames", "--steps", 600, "--latent-dim", 12, "--out", encoder, *common)
    (folder / "demos").mkdir(exist_ok=True)
    env, rng = Reach(sparse=True), np.random.default_rng(0)
    for episode in range(20):
        frames, actions, rewards = [env.reset(seed=500 + episode)[0]], [], []
        for _ in range(20):
            actions.append(np.clip(expert(env) + rng.normal(0, 0.2, 2), -1, 1))
            frame, reward, *_ = env.step(actions[-1])
            frames.append(frame)
            rewards.append(reward)
        np.savez(folder / "demos" / f"{episode}.npz", obs=frames[:-1], action=actions, reward=rewards)
    print(f"random play: success {play(SPARSE, 200)[1]:.1%}")
    success = {}
    for steps, given in ((4000, True), (4000, False), (8000, False)):
        options = (
            "--encoder",
            encoder,
            "--steps",
            steps,
            "--set",
            "sac.gamma=0.9",
            *["--demos", folder / "demos"] * given,
        )
        result = evaluate(
            latentpilot("train-agent", SPARSE, *options, "--out", folder / "agent", *common)["agent"], 200
        )
        print(f"{steps:,} steps, demos {given}: {score(result)}, success {result['success_rate']:.1%}", flush=True)
        success[steps, given] = result["success_rate"]
    hold("demos, success in half the steps", success[4000, True], success[8000, False])


def laps(folder, common):
    """A lap takes a good agent about 225 decisions."""
    recorded = latentpilot(
        "collect", "CarRacing-v3", "--agent", args.agent, "--frames", 4500, "--out", folder / "laps", *common
    )
    encoder = args.agent / "encoder.safetensors"
    made = latentpilot(
        "train-agent", "--demos", folder / "laps", "--encoder", encoder, "--out", folder / "agent", *common
    )
    imitator, teacher = evaluate(made["agent"], 20), evaluate(args.agent, 20)
    print(f"{recorded['episodes']} laps: imitator {score(imitator)}; its teacher {score(teacher)}")
    hold("imitation, share of the teacher's return", imitator["mean_return"] / teacher["mean_return"], 0.8)


def tub(folder, common):
    options = "--demos", args.data / "donkey-tub.tar.gz", "--set", "ae.crop=[40,0,0,0]", "--set", "ae.steps=600"
    made = latentpilot("train-agent", *options, "--out", folder, *common)
    print(f"held-out steering error {made['action_error'][0]:.3f}; the mean gives {made['constant_error'][0]:.3f}")


for seed in args.seeds:
    print(f"seed {seed}")
    globals()[args.part](args.out / f"{args.part}-{seed}", ("--seed", seed, "--force"))
