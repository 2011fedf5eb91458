"""Teaches an encoder scenes that its dataset lacked, while its latents keep their meaning."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...data.system.budget import Budget
from ..encoder import Encoder
from ..preprocess import Prepare
from ..settings import AeSettings
from ..snapshot import keep_random_state
from .calibrate import psnr
from .loader import Indices, TrainValSplit, hold_out
from .trainer import Trainer

_RATE_SHARE = 0.6
# Neighbouring frames are near copies, so they are held out in stretches of this many.
_STRETCH = 32


class _Shrunk:
    def __init__(self, frames: Tensor, prepare: Prepare) -> None:
        self._frames, self._prepare = frames, prepare

    def __getitem__(self, indices: Indices) -> Tensor:
        return self._prepare.scale(self._frames[torch.from_numpy(indices)].contiguous())


def shortfall(encoder: Encoder, shrunk: Tensor) -> float:
    """By how many dB it rebuilds these frames, as `Prepare.shrink` gives them, worse than its held-out ones."""
    reached = psnr(encoder.autoencoder(), _Shrunk(shrunk, encoder.prepare), np.arange(len(shrunk)))
    return encoder.info.statistics.val_psnr - reached


@keep_random_state()
def refresh(
    encoder: Encoder, known: Tensor, new: Tensor, settings: AeSettings, budget: Budget, seed: int
) -> tuple[Encoder, float]:
    """Fine-tune a copy on both sets of shrunk frames. Also returns the dB that it gains on held-out `new` ones."""
    stretch = np.arange(len(new) + len(known)) // _STRETCH
    train, held = hold_out(stretch[: len(new)], settings.validation, np.random.default_rng(seed))
    train = np.concatenate([train, len(new) + np.arange(len(known))])
    images = _Shrunk(torch.cat([new, known]), encoder.prepare)
    split = TrainValSplit(images, stretch, train, train, held, len(stretch), encoder.info.recipe)
    settings = replace(settings, learning_rate=_RATE_SHARE * settings.learning_rate)
    trainer = Trainer(split, encoder.spec, settings, encoder, seed, encoder.mean.device, anchored=True)
    for _ in trainer.train(budget):
        pass
    renewed = trainer.finish()
    return renewed, psnr(renewed.autoencoder(), images, held) - psnr(encoder.autoencoder(), images, held)
