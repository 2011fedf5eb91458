"""The pictures of CarRacing in the docs, from the run of `records.py carracing-15 --seeds 1` on this code.

`plot` first gives SB3's CnnPolicy the same preset, seed and minutes, for which it needs the machine to itself.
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
from records import ROWS, folder_of, measure
from saved import folder_for_this_code, saved

from latentpilot.control import load_agent
from latentpilot.control.agent.play import play
from latentpilot.control.config.resolve import resolve
from latentpilot.control.sweeping.pixels import PixelAgent
from latentpilot.data import EnvPool
from latentpilot.data.system.budget import Budget

ROW = "carracing-15"
(ENV,), (_, MINUTES), (SEED, *_), EPISODES, _ = ROWS[ROW]
PICTURES = Path(__file__).parents[1] / "docs" / "pictures"


def curve(folder, column, earlier_seconds):
    """Minutes, and a column of the training log."""
    rows = csv.DictReader((folder / "progress.csv").read_text().splitlines())
    seconds, values = np.array([(row["time/seconds"], row[column]) for row in rows if row.get(column)], float).T
    return (seconds + earlier_seconds) / 60, values


def cnn(folder):
    folder.mkdir(parents=True, exist_ok=True)
    # A million frames would not fit in memory. It never fills this many.
    settings, budget = resolve(ENV, overrides={"sac.buffer_size": 20_000}), Budget.of(None, MINUTES)
    with EnvPool(settings.env, settings.workers) as pool:
        agent = PixelAgent(pool, settings, folder, budget, SEED, "cpu")
        agent.train()
        cost = {"env_steps": agent.collector.steps, "minutes": budget.elapsed / 60}
        episodes = play(pool, agent, range(FRESH_SEED, FRESH_SEED + EPISODES), Budget())
    returns = [episode.total_reward for episode in episodes]
    return cost | {"mean_return": fmean(returns), "std_return": pstdev(returns)}


def plot(out):
    ours, theirs = folder_of(out, ROW, ENV, SEED), out / f"{ROW}-cnn"
    record, baseline = measure(ours, ROW, ENV, SEED), saved(theirs / "score.json", lambda: cnn(theirs))
    print(f"CnnPolicy: {baseline}")
    before = json.loads((ours / "run.json").read_text())["seconds"]
    sides = {
        "latentpilot": (ours / "agent", before, record["scored"]["mean_return"]),
        "Stable-Baselines3 SAC with CnnPolicy": (theirs, 0.0, baseline["mean_return"]),
    }
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    # The CNN ends so few training episodes that their mean lags far behind it, so evaluations are the main line.
    for name, (folder, earlier, score) in sides.items():
        label = f"{name}: {score:.0f} on {EPISODES} tracks"
        (line,) = axes.plot(*curve(folder, "eval/mean_reward", earlier), "o-", label=label)
        axes.plot(*curve(folder, "rollout/ep_rew_mean", earlier), ":", color=line.get_color())
    axes.plot([], "o-", color="grey", label="evaluations")
    axes.plot([], ":", color="grey", label="mean of the last 20 training episodes")
    axes.axvspan(0, before / 60, color="C0", alpha=0.08)
    axes.text(before / 120, 500, "recording and first encoder", rotation=90, ha="center", va="center", color="C0")
    axes.set(xlabel="minutes", ylabel="return", xlim=(0, MINUTES + 0.5), title=ENV)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(PICTURES / "carracing.png", dpi=110)


def animation(out):
    """Eight seconds of the first scored track: the frames, and what the decoder makes of their latents."""
    agent, env, frames = load_agent(folder_of(out, ROW, ENV, SEED)), gym.make(ENV), []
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
    globals()[args.picture](folder_for_this_code(args.out))
