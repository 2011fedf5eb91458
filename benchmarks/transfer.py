"""Cartpole swingup, learned on its own encoder and on one from cartpole balance. All else is the same."""

import argparse
from pathlib import Path

from commands import evaluate, hold, latentpilot, random_play, score

ENV = "dm_control/cartpole-{}-v0"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
args = parser.parse_args()

scores = {}
for source in ("swingup", "balance"):
    folder, common = args.out / f"transfer-{source}", ["--seed", args.seed, "--force"]
    frames, encoder, agent = folder / "dataset", folder / "encoder.safetensors", folder / "agent"
    collected = latentpilot("collect", ENV.format(source), "--frames", 2500, "--out", frames, *common)
    latentpilot("train-ae", frames, "--steps", 1000, "--out", encoder, *common)
    trained = latentpilot(
        "train-agent", ENV.format("swingup"), "--encoder", encoder, "--steps", 100_000, "--out", agent, *common
    )
    steps = collected["env_steps"] + trained["env_steps"]
    scores[source] = evaluate(agent, 12)
    print(f"encoder from {source}: {score(scores[source])}; {steps:,} env steps", flush=True)
hold("transfer, share of the return", scores["balance"]["mean_return"] / scores["swingup"]["mean_return"], 0.9)
print(random_play(ENV.format("swingup"), 10))
