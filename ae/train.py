"""Trains a denoising autoencoder for each camera of a dataset."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.budget import Budget, stop_gently, stop_requested
from ..data.cores import keep_freed_memory, usable_cores
from ..data.dataset import Dataset
from ..data.errors import LatentpilotError
from ..data.files import PathLike, check_file_free
from ..data.progress import Progress
from .calibrate import measure, psnr, spread_over, survey
from .corrupt import Corrupt, warp
from .device import pick_device, torch_threads
from .encoder import Encoder, EncoderInfo
from .feed import Feed, Indices, hold_out
from .graph import Graphed
from .losses import denoising_loss
from .models import Architecture, Autoencoder
from .muon import Muon
from .picture import save_rows
from .prepare import Prepare
from .settings import AeSettings
from .store import Encoders, encoders_for, save_encoders

_DEFAULT_MINUTES = 1.0
# A batch of 16 cannot keep more of them busy.
_MOST_THREADS = 8
_WARM_UP_STEPS = 20
_WEIGHT_DECAY = 0.05
# Measuring the latents and writing the files takes about as long as this many steps.
_CLOSING_STEPS = 50


@dataclass(frozen=True)
class TrainedEncoder:
    """PSNR is in dB on held-out frames, averaged over cameras."""

    encoder: Path
    picture: Path
    env: str | None
    val_psnr: float
    mean_image_psnr: float
    steps: int
    seconds: float
    interrupted: bool


def picture_path(encoder: Path) -> Path:
    return encoder.with_name(f"{encoder.stem}.preview.png")


@stop_gently()
def train_encoder(
    dataset: Dataset,
    out: PathLike,
    settings: AeSettings | None = None,
    *,
    start: Encoders | None = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
) -> TrainedEncoder:
    """Train on `dataset`, from scratch or from `start`, and write the encoder with a picture of its work."""
    settings, out = settings or AeSettings(), Path(out)
    budget = Budget.of(None, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))
    check_file_free(out, force)
    if len(dataset) < 2:
        raise LatentpilotError(f"{dataset} holds a single frame. Record more; a few thousand are usual.")
    keys = [dataset.camera(settings.key)] if settings.key else list(dataset.cameras)
    earlier = encoders_for({key: dataset.cameras[key] for key in keys}, start, str(dataset)) if start else {}
    for encoder in earlier.values():
        _check_start(encoder, settings)
    keep_freed_memory()
    encoders, rows, steps = {}, [], 0
    with torch_threads(min(torch.get_num_threads(), usable_cores(), _MOST_THREADS)):
        for position, key in enumerate(keys):
            share = Budget(settings.steps, budget.seconds_left / (len(keys) - position))
            trainer = _Trainer(dataset, key, settings, earlier.get(key), seed, pick_device(device))
            steps += trainer.train(share)
            encoders[key] = trainer.finish()
            rows += trainer.examples(encoders[key])
    if stop_requested() and out.exists():
        # A finished encoder is not replaced by an unfinished one.
        out = out.with_name(f"{out.stem}.interrupted{out.suffix}")
    save_encoders(out, encoders)
    save_rows(picture_path(out), rows)
    scores = np.mean([(e.info.statistics.val_psnr, e.info.statistics.mean_image_psnr) for e in encoders.values()], 0)
    env = dataset.recipe.id if dataset.recipe else None
    return TrainedEncoder(
        out, picture_path(out), env, float(scores[0]), float(scores[1]), steps, budget.elapsed, stop_requested()
    )


def _check_start(encoder: Encoder, settings: AeSettings) -> None:
    """Fine-tuning keeps the encoder's shape, so a setting that asks for another cannot be met."""
    shape, defaults = encoder.autoencoder().architecture, AeSettings()
    kept = {"latent_dim": shape.latent_dim, "keypoints": shape.keypoints, "width": shape.width}
    for name, value in (kept | {"crop": encoder.spec.crop, "size": encoder.spec.seen}).items():
        if getattr(settings, name) not in (value, getattr(defaults, name)):
            raise LatentpilotError(f"{encoder.name} has {name} {value}, and fine-tuning cannot change that.")


def _architecture(settings: AeSettings, fixed_camera: bool) -> Architecture:
    keypoints = settings.keypoints
    if keypoints is None:
        keypoints = settings.latent_dim // 4 if fixed_camera else 0
    if 2 * keypoints >= settings.latent_dim:
        raise LatentpilotError(f"{keypoints} keypoints need --latent-dim {2 * keypoints + 1} or more.")
    return Architecture(keypoints, settings.latent_dim - 2 * keypoints, settings.width)


class _Trainer:
    """One camera's training."""

    def __init__(
        self, dataset: Dataset, key: str, settings: AeSettings, start: Encoder | None, seed: int, device: torch.device
    ) -> None:
        torch.manual_seed(seed)
        self._settings, self._episode, self._recipe = settings, dataset.episode, dataset.recipe
        self._rng = np.random.default_rng(seed)
        self._spec = start.spec if start else dataset.cameras[key].viewed(settings.crop, settings.size)
        self._feed = Feed(dataset, key, Prepare(self._spec).to(device), settings.cache_mb << 20)
        self._train, self._held = hold_out(dataset.episode, settings.validation, self._rng)
        self._scene = survey(self._feed[spread_over(self._train, 192)])
        if start:
            self._model = copy.deepcopy(start.autoencoder()).requires_grad_(True)
        else:
            self._model = Autoencoder(
                _architecture(settings, self._scene.fixed_camera), self._spec.hwc[2], self._spec.seen
            )
            self._model.contrast.copy_(self._scene.contrast)
        self._model.background.copy_(self._scene.background)
        self._model.to(device)
        self._corrupt = Corrupt(self._spec.kinds, settings.corruption).to(device)
        self._warp = not self._scene.fixed_camera and len(self._train) < settings.warp_below
        self._rate, self._ramp = torch.zeros((), device=device), torch.zeros((), device=device)
        self._optimiser = Muon(self._model.parameters(), self._rate, _WEIGHT_DECAY)
        self._clean = self._feed[np.resize(self._train, settings.batch_size)]
        self._loss = torch.zeros((), device=device)

    def _batches(self) -> Iterator[Indices]:
        size = self._settings.batch_size
        while True:
            yield from np.resize(self._rng.permutation(self._train), (math.ceil(len(self._train) / size), size))

    def _step(self) -> None:
        clean = warp(self._clean) if self._warp else self._clean
        self._model.zero_grad()
        loss = denoising_loss(self._model, self._corrupt(clean), clean, self._scene.fixed_camera, self._ramp)
        loss.backward()
        self._optimiser.step()
        self._loss.copy_(loss.detach())

    def train(self, budget: Budget) -> int:
        step = Graphed(self._step, self._rate.device)
        begun, count, checks, score = budget.elapsed, 0, 0, ""
        with Progress("train-ae") as progress:
            for count, batch in enumerate(self._batches(), 1):
                used = budget.used(count - 1)
                self._ramp.fill_(min(1, 2 * used))
                self._rate.fill_(self._settings.learning_rate * min(count / _WARM_UP_STEPS, 1, 1.5 * (1 - used)))
                self._clean.copy_(self._feed[batch])
                step()
                if used * 8 >= checks + 1:
                    checks = math.floor(used * 8)
                    score = f", held-out PSNR {psnr(self._model, self._feed, spread_over(self._held, 64)):.1f} dB"
                closing = _CLOSING_STEPS * (budget.elapsed - begun) / count
                done = budget.over(count) or (count > _WARM_UP_STEPS and budget.seconds_left < closing)
                progress.update(1.0 if done and not stop_requested() else used, f"{count:,} steps{score}")
                if done:
                    break
        if not self._loss.isfinite():
            raise LatentpilotError("The autoencoder's loss is no longer a number. Try a lower ae.learning_rate.")
        return count

    def finish(self) -> Encoder:
        statistics = measure(self._model, self._scene, self._feed, self._episode, self._train, self._held)
        return Encoder(EncoderInfo(self._spec, self._model.architecture, statistics, self._recipe), self._model)

    def examples(self, encoder: Encoder) -> list[tuple[str, Tensor]]:
        clean = self._feed[spread_over(self._held, 8)]
        corrupted = self._corrupt(clean)
        return [("clean", clean), ("corrupted", corrupted), ("rebuilt", encoder.rebuild(encoder.embed(corrupted)))]
