"""Our autoencoder beside the DonkeyCar recipe, on a real tub: its first 800 frames train, and its last 200 test."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from latentpilot.ae import AeSettings, load_encoder, train_encoder
from latentpilot.ae.outside.donkey import DonkeyArchitecture, DonkeyAutoencoder
from latentpilot.ae.training.calibrate import decibels
from latentpilot.data import Dataset, DatasetWriter
from latentpilot.data.errors import import_extra
from latentpilot.data.importers.opening import open_frames

from .timing import race

CROP, SPLIT, TARGET_DB = 40, 800, 19.9


@contextmanager
def tub(options):
    with open_frames(options.data / "donkey-tub.tar.gz") as whole, tempfile.TemporaryDirectory() as folder:
        frames = whole.frames(slice(None))
        with DatasetWriter(folder, whole.cameras) as writer:
            for frame in frames[:SPLIT]:
                writer.add(0, dict.fromkeys(whole.cameras, frame))
        yield Dataset(folder), frames[SPLIT:]


def train_ours(dataset, folder, steps, device, seed=0):
    settings = AeSettings(crop=(CROP, 0, 0, 0), steps=steps)
    return train_encoder(dataset, folder / "e.safetensors", settings, seed=seed, device=str(device), force=True).encoder


class Recipe:
    """aae-train-donkeycar's network, optimiser and corruptions, with its frames already in memory."""

    def __init__(self, dataset, device):
        self.cv2 = import_extra("cv2", "atari", "The DonkeyCar recipe")
        torch.manual_seed(0)
        self.frames, self.device, self.rng = dataset.frames(slice(None))[:, CROP:], device, np.random.default_rng(0)
        self.network = DonkeyAutoencoder(DonkeyArchitecture(32)).to(device, memory_format=torch.channels_last)
        self.optimiser = torch.optim.Adam(self.network.parameters(), 1e-4, fused=True)

    def pair(self, frame):
        """A corrupted frame and its target."""
        flip, shade, blur, smear, brighten, cut = self.rng.random(6) < (0.5, 0.3, 0.5, 0.5, 0.4, 0.3)
        target = frame[:, ::-1] if flip else frame
        image = target.copy()
        if shade:
            image[:, : self.rng.integers(20, 140)] //= 2
        if blur:
            image = self.cv2.GaussianBlur(image, (5, 5), self.rng.uniform(0.1, 2))
        if smear:
            image = self.cv2.blur(image, (int(self.rng.integers(3, 8)), 1))
        if brighten:
            image = self.cv2.add(image, (float(self.rng.uniform(-25, 25)),) * 4)
        if cut:
            top, left = self.rng.integers(64), self.rng.integers(128)
            image[top : top + 16, left : left + 32] = 128
        return image, target

    def tensor(self, frames):
        return torch.from_numpy(np.array(frames)).to(self.device).permute(0, 3, 1, 2) / 255

    def train(self, steps):
        for _ in range(steps):
            pairs = map(self.pair, self.frames[self.rng.integers(len(self.frames), size=8)])
            images, targets = map(self.tensor, zip(*pairs, strict=True))
            self.optimiser.zero_grad()
            (self.network.decode(self.network(images)) - targets).square().sum().backward()
            self.optimiser.step()

    @torch.no_grad()
    def psnr(self, frames):
        images = self.tensor(frames[:, CROP:])
        return decibels(float((self.network.decode(self.network(images)) - images).square().mean()))


def images(options):
    """Our side is a whole `train_encoder` call, with its set-up and its files."""
    steps = 2000 if options.device.type == "cuda" else 100
    with tub(options) as (dataset, _), tempfile.TemporaryDirectory() as folder:
        recipe, units = Recipe(dataset, options.device), np.array([8 * 30, AeSettings().batch_size * steps])
        sides = lambda: recipe.train(30), lambda: train_ours(dataset, Path(folder), steps, options.device)
        yield race("Autoencoder, per image", "DonkeyCar recipe", *sides, units, 2, [torch.get_num_threads()])


def time_to_quality(options):
    """Our rate falls to zero within a budget, so we are given longer ones until three seeds all get there."""

    def attempt(steps, seed):
        start = time.perf_counter()
        encoder = load_encoder(train_ours(dataset, Path(folder), steps, options.device, seed))
        took, rebuilt = time.perf_counter() - start, encoder.decode(encoder.encode(test))
        return took if decibels(np.mean(((rebuilt - test[:, CROP:].astype(float)) / 255) ** 2)) >= TARGET_DB else None

    with tub(options) as (dataset, test), tempfile.TemporaryDirectory() as folder:
        for steps in (int(60 * 1.3**power) for power in range(15)):
            if attempt(steps, 0) and all(times := [attempt(steps, seed) for seed in (1, 2, 3)]):
                break
        ours, recipe, spent, reached = np.median(times), Recipe(dataset, options.device), 0.0, 0.0
        while spent < options.patience * ours and reached < TARGET_DB:
            start = time.perf_counter()
            recipe.train(200)
            spent += time.perf_counter() - start
            reached = recipe.psnr(test)
    over = "" if reached >= TARGET_DB else "over "
    peer = f"DonkeyCar recipe, stopped at {reached:.1f} dB"
    spread = f"{spent / max(times):.0f} to {spent / min(times):.0f}"
    cells = f"{over}{1000 * spent:,.0f}", f"{1000 * ours:,.0f}", f"{over}{spent / ours:.0f}×", spread
    yield f"| Time to {TARGET_DB} dB on the tub ({steps} steps) | {peer} | {' | '.join(cells)} |"
