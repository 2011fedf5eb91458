"""Trains a denoising autoencoder for each camera of a dataset."""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image

from ...data.dataset.reader import Dataset
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget, Interval, stop_gently, stop_requested
from ...data.system.files import ENCODER_MARK, PathLike, check_file_free, in_use, locked, not_ours
from ...data.system.progress import say
from ...data.system.resources import keep_freed_memory
from ...data.system.stored import check_unchanged
from ..device import pick_device, torch_threads
from ..encoder import Encoder
from ..picture import save_rows
from ..settings import AeSettings
from ..snapshot import load_snapshot, save_snapshot
from ..store import Encoders, encoders_for, save_encoders, stored_training
from .cameras import chosen_cameras, group_cameras
from .distributed import ALONE, DistributedContext
from .loader import split_dataset
from .trainer import Trainer, training_threads

_DEFAULT_MINUTES = 1.0
# What a resumed run may change.
FREE_ON_RESUME = "steps", "minutes", "learning_rate", "checkpoint_seconds", "cache_mb"


@dataclass(frozen=True)
class TrainedEncoder:
    """PSNR is in dB on held-out frames, averaged over cameras. Under `torchrun`, only `rank` 0 writes the files."""

    encoder: Path
    picture: Path
    env: str | None
    val_psnr: float
    mean_image_psnr: float
    steps: int
    seconds: float
    interrupted: bool
    rank: int = 0


def picture_path(encoder: Path) -> Path:
    return encoder.with_name(f"{encoder.stem}.preview.png")


def checkpoint_path(encoder: Path) -> Path:
    return encoder.with_name(f"{encoder.name}.checkpoint")


def _interrupted_path(encoder: Path) -> Path:
    return encoder.with_name(f"{encoder.stem}.interrupted{encoder.suffix}")


def check_encoder_free(out: Path, force: bool, resume: bool) -> None:
    """Fail now, not after the work, unless the encoder, its picture and its checkpoint may all be written."""
    for encoder in (out, _interrupted_path(out)) if out.exists() else (out,):
        check_file_free(encoder, force or resume, ENCODER_MARK)
        if picture_path(encoder).exists() and not _is_preview(picture_path(encoder)):
            raise not_ours(picture_path(encoder))
    check_file_free(checkpoint_path(out), True, ENCODER_MARK)
    if checkpoint_path(out).exists() and not (resume or force):
        raise LatentpilotError(f"Training {out} was cut short. Carry on with --resume, or start again with --force.")


def _is_preview(path: Path) -> bool:
    """By the grey margin along its top."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.crop((0, 0, picture.width, 2)).getcolors() == [(2 * picture.width, (221, 221, 221))]
    except (OSError, Image.DecompressionBombError):
        return False


def earlier_training(out: Path) -> dict[str, Any]:
    """The settings, seed and sources of the training into `out`, cut short or finished, if there is one."""
    checkpoint = checkpoint_path(out)
    return load_snapshot(checkpoint) if checkpoint.exists() else stored_training(out) if out.exists() else {}


@stop_gently()
def train_encoder(
    dataset: Dataset,
    out: PathLike,
    settings: AeSettings | None = None,
    *,
    start: Encoders | None = None,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
    resume: bool = False,
    context: DistributedContext = ALONE,
) -> TrainedEncoder:
    """Train on `dataset`, from scratch or from `start`, and write the encoder with a picture of its work.

    `resume` carries on from the last checkpoint, and the budget counts what was spent before it.
    """
    settings, out = settings or AeSettings(), Path(out)
    budget = Budget.of(None, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))
    checkpoint = checkpoint_path(out)
    if len(dataset) < 2:
        raise LatentpilotError(f"{dataset} holds a single frame. Record more; a few thousand are usual.")
    context.check_batch(settings.batch_size)
    keep_freed_memory()
    with locked(out) if context.leads else nullcontext(), in_use(*dataset.folders), torch_threads(training_threads()):
        check_encoder_free(out, force, resume)
        job = _Job(dataset, settings, start, seed, checkpoint, budget)
        if resume and out.exists() and not checkpoint.exists() and not force:
            job.check(stored_training(out), ("minutes", "checkpoint_seconds", "cache_mb"), f"{out} was trained")
            say(f"{out} is finished already. To train it further, give it as --from.")
            encoders, steps = encoders_for(job.cameras, out, str(dataset)), 0
        else:
            if resume and checkpoint.exists():
                job.restore(load_snapshot(checkpoint))
            encoders, rows, steps = job.run(pick_device(device), context)
            if stop_requested() and out.exists():
                # An earlier encoder is not replaced by an unfinished one.
                out = _interrupted_path(out)
            if context.leads:
                save_encoders(out, encoders, job.training())
                save_rows(picture_path(out), rows)
                if not stop_requested():
                    checkpoint.unlink(missing_ok=True)
    scores = np.mean([(e.info.statistics.val_psnr, e.info.statistics.mean_image_psnr) for e in encoders.values()], 0)
    env, (ours, plain) = dataset.recipe.id if dataset.recipe else None, scores.tolist()
    return TrainedEncoder(
        out, picture_path(out), env, ours, plain, steps, budget.elapsed, stop_requested(), context.rank
    )


class _Job:
    """Trains each group of cameras in turn, and keeps one checkpoint for them all."""

    def __init__(
        self,
        dataset: Dataset,
        settings: AeSettings,
        start: Encoders | None,
        seed: int | None,
        path: Path,
        budget: Budget,
    ) -> None:
        self._dataset, self._settings, self._path, self._budget = dataset, settings, path, budget
        self._seed = seed
        self.cameras = cameras = {key: dataset.cameras[key] for key in chosen_cameras(dataset, settings)}
        self._starts = encoders_for(cameras, start, str(dataset)) if start else {}
        for encoder in self._starts.values():
            _check_start(encoder, settings)
        self._groups = group_cameras(dataset, settings, self._starts)
        ends = [zlib.crc32(dataset.frames([0, len(dataset) - 1], key).data) for key in cameras]
        starts = [zlib.crc32(repr(each.info.statistics.mean).encode()) for each in self._starts.values()]
        self._state: dict[str, Any] = {
            "source": {"dataset": [len(dataset), *ends], "--from": starts},
            "settings": msgspec.json.decode(msgspec.json.encode(settings)),
            "seed": seed or 0,
            "trainers": [],
        }

    def training(self) -> dict[str, Any]:
        return {name: self._state[name] for name in ("source", "settings", "seed")}

    def check(self, earlier: Mapping[str, Any], free: Sequence[str], subject: str) -> None:
        """Refuse what differs from an earlier training and can no longer take effect."""
        if earlier:
            was = {
                **earlier["source"],
                "ae": msgspec.convert(earlier["settings"], AeSettings),
                "--seed": earlier["seed"],
            }
            seed = earlier["seed"] if self._seed is None else self._seed
            now = {**self._state["source"], "ae": self._settings, "--seed": seed}
            # Format 1 only knew whether there was an encoder to start from.
            now["--from"] = bool(now["--from"]) if isinstance(was["--from"], bool) else now["--from"]
            advice = "Resume with the same one, or start again with --force."
            check_unchanged(was, now, subject, advice, free=[f"ae.{name}" for name in free])

    def restore(self, state: dict[str, Any]) -> None:
        self.check(state, FREE_ON_RESUME, f"{self._path} is from a training")
        self._state = state | {"settings": self._state["settings"]}
        self._budget.spend(state["seconds"])

    def run(
        self, device: torch.device, context: DistributedContext
    ) -> tuple[dict[str, Encoder], list[tuple[str, torch.Tensor]], int]:
        encoders, rows, steps, states = {}, [], 0, self._state["trainers"]
        interval = Interval(self._settings.checkpoint_seconds)
        for position, (keys, sources, spec) in enumerate(self._groups):
            earlier = states[position] if position < len(states) else None
            spent = earlier["seconds"] if earlier else 0.0
            share = Budget(self._settings.steps, (self._budget.seconds_left + spent) / (len(self._groups) - position))
            share.spend(spent)
            start = self._starts.get(keys[0])
            seed = self._state["seed"]
            split = split_dataset(self._dataset, sources, spec, self._settings, seed, device)
            trainer = Trainer(split, spec, self._settings, start, seed, device, context)
            if earlier:
                trainer.restore(earlier)

            def note(trainer: Trainer = trainer, share: Budget = share, position: int = position) -> None:
                states[position : position + 1] = [trainer.state() | {"seconds": share.elapsed}]
                if context.leads and (interval.due() or stop_requested()):
                    with interval:
                        save_snapshot(self._path, self._state | {"seconds": self._budget.elapsed})

            if position + 1 >= len(states) or not math.isfinite(self._budget.seconds):
                trainer.train(share, note)
            encoder = trainer.finish()
            encoders |= dict.fromkeys(keys, encoder)
            rows += trainer.examples(encoder)
            steps += trainer.steps
        return encoders, rows, steps


def _check_start(encoder: Encoder, settings: AeSettings) -> None:
    """Fine-tuning keeps the encoder's shape, so a setting that asks for another cannot be met."""
    shape, defaults = encoder.autoencoder().architecture, AeSettings()
    kept = {"latent_dim": shape.latent_dim, "keypoints": shape.keypoints, "width": shape.width}
    for name, value in (kept | {"crop": encoder.spec.crop, "size": encoder.spec.seen}).items():
        if getattr(settings, name) not in (value, getattr(defaults, name)):
            raise LatentpilotError(f"{encoder.name} has {name} {value}, and fine-tuning cannot change that.")
    if settings.crops or settings.sizes or settings.kinds:
        raise LatentpilotError(f"Fine-tuning keeps the crop, size and channel kinds of {encoder.name}.")
