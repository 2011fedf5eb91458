"""How well the drift score tells a real tub's last 200 frames from spoiled ones, after training on the first 800."""

import argparse
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from commands import latentpilot
from matplotlib.cbook import get_sample_data
from PIL import Image

from latentpilot.ae import load_encoder
from latentpilot.data import Dataset
from latentpilot.data.dataset.writer import DatasetWriter

SPLIT = 800

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=os.environ.get("LATENTPILOT_DATA", "../shared/data"))
parser.add_argument("--crops", type=int, nargs="+", default=[40, 0], help="Rows to remove from the top.")
args = parser.parse_args()
archive = args.data / "donkey-tub.tar.gz"
if not archive.is_file():
    raise SystemExit(f"Skipped: {archive} is absent. Name its folder with --data.")


def resized(frames, size=(160, 120)):
    return np.stack([Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in frames])


def spoiled(frames):
    rng, count = np.random.default_rng(0), len(frames)
    noise, photo = rng.normal(0, 3, frames.shape), np.asarray(Image.open(get_sample_data("grace_hopper.jpg")))
    env = gym.make("CarRacing-v3")
    env.reset(seed=0)
    kinds = {
        "covered, dark": rng.uniform(0, 40, (count, 1, 1, 1)) + noise,
        "covered, in the frame's mean colour": frames.mean((1, 2), keepdims=True) + noise,
        "covered, translucent": resized(resized(frames, (3, 2))) + noise,
        "upside down": frames[:, ::-1, ::-1],
        "other scene, the same room above the track": resized(frames[:, :45, 40:120]),
        "other scene, parts of a photograph": resized(
            photo[y : y + 240, x : x + 320] for y, x in rng.integers(0, (360, 192), (count, 2))
        ),
        "other scene, CarRacing": resized(env.step(np.array([0, 0.1, 0]))[0] for _ in range(count)),
        "10% darker": frames * 0.9,
        "30% darker": frames * 0.7,
    }
    return {kind: values.clip(0, 255).astype(np.uint8) for kind, values in kinds.items()}


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    latentpilot("import", archive, "--out", folder / "whole")
    whole = Dataset(folder / "whole")
    with DatasetWriter(folder / "train", whole.cameras) as writer:
        for frame in whole.frames(slice(SPLIT)):
            writer.add(0, {"image": frame})
    test = whole.frames(slice(SPLIT, None))
    sets = {"normal": test} | spoiled(test)
    for crop in args.crops:
        # The score depends on neither the weights nor the seed, so one step of training gives the same as many.
        out = folder / f"{crop}.safetensors"
        latentpilot("train-ae", folder / "train", "--out", out, "--crop", f"{crop},0,0,0", "--steps", 1)
        encoder = load_encoder(out)
        scores = {kind: encoder.drift(encoder.prepare(torch.from_numpy(frames))) for kind, frames in sets.items()}
        print(f"crop {crop},0,0,0")
        for kind, values in scores.items():
            auroc = "" if kind == "normal" else f"AUROC {(values[:, None] > scores['normal']).double().mean():.3f}, "
            print(f"  {kind}: {auroc}fires on {(values > 1).double().mean():.1%}, median {values.median():.2f}")
