"""`latentpilot train-ae`."""

import time
from collections.abc import Sequence
from pathlib import Path

from ...ae.store import Encoders
from ...ae.training.distributed import torchrun_context
from ...ae.training.train import TrainedEncoder, check_encoder_free, earlier_training, train_encoder
from ...data.importers.opening import open_frames
from ...data.system.files import PathLike, as_paths
from ..config.resolve import Overrides, resolve


def train_ae(
    datasets: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    start: Encoders | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
    resume: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> TrainedEncoder:
    """Train an encoder, with the preset of the env that the frames came from. `start` is one to fine-tune.

    Under `torchrun`, every process makes this call, and they train one encoder together.
    """
    started = time.monotonic()
    check_encoder_free(Path(out), force, resume)
    earlier = {"ae": training["settings"]} if resume and (training := earlier_training(Path(out))) else None
    with torchrun_context(device) as context, open_frames(*as_paths(datasets)) as dataset:
        if minutes is not None and minutes > 0:
            minutes = max(minutes - (time.monotonic() - started) / 60, 1e-3)
        env = dataset.recipe.id if dataset.recipe else ""
        # An encoder that is fine-tuned keeps its own shape, whatever the preset's is.
        chosen = resolve("" if start else env, config, settings, None, earlier, ae={"steps": steps, "minutes": minutes})
        return train_encoder(
            dataset, out, chosen.ae, start=start, seed=seed, device=device, force=force, resume=resume, context=context
        )
