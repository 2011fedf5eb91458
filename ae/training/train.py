"""Trains a denoising autoencoder for each camera of a dataset."""

import math
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from ...data.dataset.reader import Dataset
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget, Interval, stop_gently, stop_requested
from ...data.system.files import ENCODER_MARK, PathLike, check_file_free, not_ours
from ...data.system.locks import in_use, locked
from ...data.system.progress import say
from ...data.system.resources import keep_freed_memory
from ...data.system.stored import check_unchanged
from ..device import pick_device, torch_threads
from ..encoder import Encoder
from ..picture import is_sheet, save_rows
from ..settings import AeSettings
from ..snapshot import keep_random_state, load_snapshot, save_snapshot
from ..store import Encoders, encoders_for, save_encoders, stored_training
from .cameras import chosen_cameras, group_cameras
from .distributed import ALONE, DistributedContext
from .loader import split_dataset
from .trainer import Trainer, training_threads

_DEFAULT_MINUTES = 1.0
# What --resume may change once training has finished, and before that.
_FREE_WHEN_FINISHED = "minutes", "checkpoint_seconds", "cache_mb"
FREE_ON_RESUME = "steps", "learning_rate", *_FREE_WHEN_FINISHED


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
        if picture_path(encoder).exists() and not is_sheet(picture_path(encoder)):
            raise not_ours(picture_path(encoder))
    check_file_free(checkpoint_path(out), True, ENCODER_MARK)
    if checkpoint_path(out).exists() and not (resume or force):
        raise LatentpilotError(f"Training {out} was cut short. Carry on with --resume, or start again with --force.")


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
    checkpoint, chosen = checkpoint_path(out), pick_device(device)
    if len(dataset) < 2:
        raise LatentpilotError(f"{dataset} holds a single frame. Record more; a few thousand are usual.")
    context.check_batch(settings.batch_size)
    keep_freed_memory()
    with locked(out) if context.leads else nullcontext(), in_use(*dataset.folders), torch_threads(training_threads()):
        check_encoder_free(out, force, resume)
        cameras = {key: dataset.cameras[key] for key in chosen_cameras(dataset, settings)}
        starts = encoders_for(cameras, start, str(dataset)) if start else {}
        for encoder in starts.values():
            _check_start(encoder, settings)
        finished = resume and out.exists() and not checkpoint.exists() and not force
        earlier = earlier_training(out) if finished or (resume and checkpoint.exists()) else {}
        training = _describe(dataset, settings, starts, earlier.get("seed", 0) if seed is None else seed)
        if earlier:
            _check_resumable(earlier, training, out, finished)
        if finished:
            say(f"{out} is finished already. To train it further, give it as --from.")
            encoders, steps = encoders_for(cameras, out, str(dataset)), 0
        else:
            budget.spend(earlier.get("seconds", 0))
            state = training | {"trainers": earlier.get("trainers", [])}
            encoders, rows, steps = _train_groups(dataset, settings, starts, state, checkpoint, budget, chosen, context)
            if stop_requested() and out.exists():
                # An earlier encoder is not replaced by an unfinished one.
                out = _interrupted_path(out)
            if context.leads:
                save_encoders(out, encoders, training)
                save_rows(picture_path(out), rows)
                if not stop_requested():
                    checkpoint.unlink(missing_ok=True)
    scores = np.mean([(e.info.statistics.val_psnr, e.info.statistics.mean_image_psnr) for e in encoders.values()], 0)
    env, (ours, plain) = dataset.recipe.id if dataset.recipe else None, scores.tolist()
    return TrainedEncoder(
        out, picture_path(out), env, ours, plain, steps, budget.elapsed, stop_requested(), context.rank
    )


def _describe(dataset: Dataset, settings: AeSettings, starts: Mapping[str, Encoder], seed: int) -> dict[str, Any]:
    """What an encoder and its checkpoint record of their training, which --resume is held to."""
    ends = [zlib.crc32(dataset.frames([0, len(dataset) - 1], key).data) for key in chosen_cameras(dataset, settings)]
    digests = [zlib.crc32(repr(each.info.statistics.mean).encode()) for each in starts.values()]
    source = {"dataset": [len(dataset), *ends], "--from": digests}
    return {"source": source, "settings": msgspec.json.decode(msgspec.json.encode(settings)), "seed": seed}


def _check_resumable(earlier: Mapping[str, Any], training: Mapping[str, Any], out: Path, finished: bool) -> None:
    """Refuse what differs from an earlier training and can no longer take effect."""
    was, now = (
        {**each["source"], "ae": msgspec.convert(each["settings"], AeSettings), "--seed": each["seed"]}
        for each in (earlier, training)
    )
    # Format 1 only knew whether there was an encoder to start from.
    now["--from"] = bool(now["--from"]) if isinstance(was["--from"], bool) else now["--from"]
    subject = f"{out} was trained" if finished else f"{checkpoint_path(out)} is from a training"
    free = [f"ae.{name}" for name in (_FREE_WHEN_FINISHED if finished else FREE_ON_RESUME)]
    check_unchanged(was, now, subject, "Resume with the same one, or start again with --force.", free=free)


@keep_random_state()
def _train_groups(
    dataset: Dataset,
    settings: AeSettings,
    starts: Mapping[str, Encoder],
    state: dict[str, Any],
    checkpoint: Path,
    budget: Budget,
    device: torch.device,
    context: DistributedContext,
) -> tuple[dict[str, Encoder], list[tuple[str, torch.Tensor]], int]:
    """Train each group of cameras in turn, with one checkpoint of `state`. Also gives example pictures, and steps."""
    groups, interval = group_cameras(dataset, settings, starts), Interval(settings.checkpoint_seconds)
    encoders, rows, steps, seed, states = {}, [], 0, state["seed"], state["trainers"]
    for position, (keys, sources, spec) in enumerate(groups):
        earlier = states[position] if position < len(states) else None
        spent = earlier["seconds"] if earlier else 0.0
        share = Budget(settings.steps, (budget.seconds_left + spent) / (len(groups) - position))
        share.spend(spent)
        split = split_dataset(dataset, sources, spec, settings, seed, device)
        trainer = Trainer(split, spec, settings, starts.get(keys[0]), seed, device, context)
        if earlier:
            trainer.restore(earlier)
        # Under a time limit, a group before the checkpoint's last has had its share.
        if position + 1 >= len(states) or not math.isfinite(budget.seconds):
            for _ in trainer.train(share):
                states[position : position + 1] = [trainer.state() | {"seconds": share.elapsed}]
                if context.leads and (interval.due() or stop_requested()):
                    with interval:
                        save_snapshot(checkpoint, state | {"seconds": budget.elapsed})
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
