"""The pictures of CarRacing in the docs, from the runs of `records.py carracing-15`.

`plot` first gives SB3's CnnPolicy the same preset and minutes, for which it needs the machine to itself.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import fmean, pstdev

import gymnasium as gym
import numpy as np
from commands import FRESH_SEED
from matplotlib.figure import Figure
from PIL import Image
from records import ROWS, folder_of

from latentpilot.control import load_agent
from latentpilot.control.play import play
from latentpilot.control.resolve import resolve
from latentpilot.control.sweeping.pixels import PixelAgent
from latentpilot.data import EnvPool
from latentpilot.data.budget import Budget

ROW = "carracing-15"
(ENV,), (_, MINUTES), SEEDS, EPISODES, _ = ROWS[ROW]
PICTURES = Path(__file__).parents[1] / "docs" / "pictures"


def curve(folder, earlier_seconds=0.0):
    """Minutes, and the mean return of the last 20 training episodes."""
    rows = csv.DictReader((folder / "progress.csv").read_text().splitlines())
    points = [(row["time/seconds"], row["rollout/ep_rew_mean"]) for row in rows if row.get("rollout/ep_rew_mean")]
    seconds, returns = np.array(points, float).T
    return (seconds + earlier_seconds) / 60, returns


def cnn(folder, minutes):
    if not (path := folder / "score.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # A million frames would not fit in memory. It never fills this many.
        settings, budget = resolve(ENV, overrides={"sac.buffer_size": 20_000}), Budget.of(None, minutes)
        with EnvPool(settings.env, settings.workers) as pool:
            agent = PixelAgent(pool, settings, folder, budget, SEEDS[0], "cpu")
            agent.train()
            cost = {"env_steps": agent.env.env_steps, "minutes": budget.elapsed / 60}
            episodes = play(pool, agent, range(FRESH_SEED, FRESH_SEED + EPISODES), Budget())
        returns = [episode.total_reward for episode in episodes]
        path.write_text(json.dumps(cost | {"mean_return": fmean(returns), "std_return": pstdev(returns)}))
    print(f"CnnPolicy: {path.read_text()}")
    return curve(folder)


def plot(out):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for seed in SEEDS:
        folder = folder_of(out, ROW, ENV, seed)
        before = json.loads((folder / "run.json").read_text())["seconds"]
        label = f"latentpilot, {len(SEEDS)} seeds" if seed == SEEDS[0] else None
        axes.plot(*curve(folder / "agent", before), color="C0", alpha=0.8, label=label)
    axes.axvspan(0, before / 60, color="C0", alpha=0.08, label="recording, and the first encoder")
    axes.plot(*cnn(out / f"{ROW}-cnn", MINUTES), color="C1", label="Stable-Baselines3 SAC with CnnPolicy")
    axes.set(xlabel="minutes", ylabel="training return, last 20 episodes", xlim=(0, MINUTES), title=ENV)
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(PICTURES / "carracing.png", dpi=110)


def animation(out):
    """Eight seconds of the first scored track: the frames, and what the decoder makes of their latents."""
    agent, env, frames = load_agent(folder_of(out, ROW, ENV, SEEDS[0])), gym.make(ENV), []
    frame, _ = env.reset(seed=FRESH_SEED)
    for step in range(550):
        if step >= 150 and step % 4 == 0:
            frames.append(frame)
        frame = env.step(agent.act(frame))[0]
    (encoder,) = agent.policy_input.encoders.values()
    gap = np.full((len(frames), frame.shape[0], 2, 3), 255, np.uint8)
    pairs = np.concatenate([frames, gap, encoder.decode(encoder.encode(np.array(frames)))], 2)
    palette = Image.fromarray(np.concatenate(pairs)).quantize(48)
    first, *rest = (Image.fromarray(pair).quantize(palette=palette, dither=Image.Dither.NONE) for pair in pairs)
    first.save(PICTURES / "carracing.gif", save_all=True, append_images=rest, duration=80, loop=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", choices=["plot", "animation"])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    PICTURES.mkdir(exist_ok=True)
    globals()[args.picture](args.out)
