"""How well a small probe reads each visible object's position from the default encoder's latent."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from commands import hold, latentpilot
from saved import folder_for_this_code, saved

from latentpilot.ae import load_encoder
from latentpilot.ae.inspection.probe import probe
from latentpilot.data import Dataset

# Each reader gives the objects' positions by name, and the frames in which all of them are in view.


def reacher(dataset):
    angles = dataset.column("sensors/position").cumsum(1)
    finger = 0.12 * np.stack([np.cos(angles).sum(1), np.sin(angles).sum(1)], 1)
    positions = np.c_[finger, finger + dataset.column("sensors/to_target")]
    return ["finger x", "finger y", "target x", "target y"], positions, np.ones(len(dataset), bool)


def cup(dataset):
    return ["cup x", "cup z", "ball x", "ball z"], dataset.column("sensors/position"), np.ones(len(dataset), bool)


def cartpole(dataset):
    x, cos, sin = dataset.column("sensors/position").T
    # The camera sees 1.65 m to each side, of a rail that is 2 m long.
    return ["cart x", "tip x", "tip z"], np.c_[x, x + sin, cos], np.maximum(abs(x), abs(x + sin)) < 1.65


def pong(dataset):
    positions = dataset.column("sensors/state")[:, [49, 54, 51, 50]]
    in_play = (positions[:, 1] > 0) & (positions[:, 0] > 49) & (positions[:, 0] < 205)
    return ["ball x", "ball y", "own paddle", "other paddle"], positions, in_play


# The env with its options, more options for the probe's own frames, and the reader.
TASKS = {
    # A target stays put for a whole episode, so the probe needs many short ones to see it in many places.
    "reacher": (["dm_control/reacher-easy-v0"], ["--max-episode-steps", 20], reacher),
    "cup": (["dm_control/ball_in_cup-catch-v0"], [], cup),
    "cartpole": (["dm_control/cartpole-swingup-v0"], [], cartpole),
    # With RAM as the observation, the same screen is rendered, and the RAM is recorded for the probe.
    "pong": (["PongNoFrameskip-v4", "--env-arg", "obs_type=ram"], [], pong),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2], help="none only collects the frames")
parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
parser.add_argument("--set", action="append", default=[], help="passed to train-ae, such as ae.keypoints=0")
args = parser.parse_args()
kept = folder_for_this_code(args.out)

for task in args.tasks:
    env, probe_options, read = TASKS[task]
    # The default encoder, on whole episodes.
    env, folder = [*env, "--set", "env.cut=0"], kept / f"probe-{task}"
    for name, options in (("train", ["--seed", 11]), ("unseen", ["--seed", 12, *probe_options])):
        words = "collect", *env, "--frames", 5000, "--out", folder / name, "--force", *options
        saved(folder / f"{name}.json", partial(latentpilot, *words))
    unseen = Dataset(folder / "unseen")
    names, positions, visible = read(unseen)
    rows = np.flatnonzero(visible)
    for seed in args.seeds:
        out = folder / f"{'-'.join([str(seed), *args.set])}.safetensors"
        settings = {"ae.corruption": 1} | dict(setting.split("=", 1) for setting in args.set)
        sets = [f"--set={name}={value}" for name, value in settings.items()]
        trained = latentpilot("train-ae", folder / "train", "--out", out, "--seed", seed, "--force", *sets)
        encoder = load_encoder(out)
        latents = np.concatenate([encoder.encode(unseen.frames(part)) for part in np.array_split(rows, 20)])
        scores = probe(latents, positions[rows], unseen.episode[rows] % 4 == 0)
        listed = ", ".join(f"{name} {value:.3f}" for name, value in zip(names, scores, strict=True))
        cost = f"{trained['val_psnr']:.1f} dB, {trained['steps']} steps, {trained['wall']:.0f} s"
        print(f"{task} seed {seed}: R² {listed}; {cost}; {visible.mean():.0%} of frames in view", flush=True)
        hold(f"{task}, worst R²", min(scores), 0.85)
