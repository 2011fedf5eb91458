"""How often the drift score fires on a scene's later frames, relit and spoiled, when it was fitted to the earlier ones.

Each cell gives the percentage for an encoder that ignores light and then, in brackets, for one that does not.
"""

import argparse
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.cbook import get_sample_data
from PIL import Image

from latentpilot.ae.drift import Drift
from latentpilot.ae.training import corrupt
from latentpilot.ae.training.calibrate import measure_drift
from latentpilot.data import Recipe
from latentpilot.data.envs.make import surroundings
from latentpilot.data.importers.opening import open_frames
from latentpilot.data.spec import infer_spec

PHOTO = Image.open(get_sample_data("grace_hopper.jpg"))
MUJOCO = "Pusher-v5", "HalfCheetah-v5"


def as_images(frames):
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255


def resized(images, size):
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def played(name):
    """300 frames of random play, ten an episode."""
    frames, size = [], {"width": 64, "height": 64} if name in MUJOCO else {}
    with surroundings(Recipe(name)), gym.make(name, render_mode="rgb_array", **size) as env:
        if name in MUJOCO:
            # A CPU takes many times as long with them.
            env.unwrapped.model.vis.quality.shadowsize = env.unwrapped.model.vis.quality.offsamples = 0
        env.action_space.seed(0)
        for number in range(300):
            if number % 10 == 0 or any(env.step(env.action_space.sample())[2:4]):
                env.reset(seed=number)
            frames.append(Image.fromarray(env.render()).resize((64, 64), Image.Resampling.BILINEAR))
    return as_images(frames)


def still():
    """A fixed camera with a little noise, before a scene in which nothing moves."""
    noise = torch.randn(300, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return as_images([PHOTO.resize((64, 64))]) + noise / 200


def tub(archive):
    with open_frames(archive) as dataset:
        return as_images(dataset.frames(slice(None)))[:, :, 40:]


def relit(images):
    lights = {change.__name__: change(images) for change in (corrupt.brightness, corrupt.colour, corrupt.shadow)}
    return {"unchanged": images, "30% darker": 0.7 * images, "30% brighter": 1.3 * images} | lights


def spoiled(images):
    (count, _, height, width), noise = images.shape, torch.randn_like(images) * 3 / 255
    corners = torch.randint(192, (count, 2)).tolist()
    return {
        "covered, dark": torch.rand(count, 1, 1, 1) * 40 / 255 + noise,
        "covered, mean colour": images.mean((2, 3), keepdim=True) + noise,
        "covered, translucent": resized(resized(images, (2, 3)), (height, width)) + noise,
        "upside down": images.flip(2, 3),
        "moved by an eighth": F.pad(images, (width // 8, 0, 0, 0), mode="replicate")[..., :width],
        "moved by a quarter": F.pad(images, (width // 4, 0, 0, 0), mode="replicate")[..., :width],
        "another scene": resized(
            as_images([PHOTO.crop((x, y, x + 320, y + 240)) for x, y in corners]), (height, width)
        ),
    }


def fired(images):
    """By change, the shares of the last fifth of the images that score above 1: with light ignored, and not."""
    split, spec = len(images) * 4 // 5, infer_spec((*images.shape[2:], 3), "uint8")
    strict = measure_drift(spec, images, np.arange(split), split)
    scores = Drift(spec, strict.centre, strict.axes, ignores_light=True), strict
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        changes = relit(images[split:]) | spoiled(images[split:])
    return {
        name: [float((score((255 * changed.clamp(0, 1)).round() / 255) > 1).float().mean()) for score in scores]
        for name, changed in changes.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("LATENTPILOT_DATA", "../shared/data"))
    archive = parser.parse_args().data / "donkey-tub.tar.gz"
    if not archive.is_file():
        raise SystemExit(f"Skipped: {archive} is absent. Name its folder with --data.")
    scenes = {"Tub": tub(archive), "Still": still()}
    scenes |= {name: played(name) for name in ("Pendulum-v1", "CartPole-v1", *MUJOCO)}
    shares = [fired(images) for images in scenes.values()]
    print("", *scenes, sep=" | ")
    for change in shares[0]:
        print(change, *(f"{100 * scene[change][0]:.0f} ({100 * scene[change][1]:.0f})" for scene in shares), sep=" | ")
