"""Trains one denoising autoencoder, for one camera or for several that share it."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import Progress
from ...data.system.resources import usable_cores
from ..device import Graphed
from ..encoder import Encoder, EncoderInfo
from ..models import Architecture, Autoencoder
from ..settings import AeSettings
from ..snapshot import random_state, seed_torch, set_random_state
from .calibrate import find_backdrops, measure, measure_drift, psnr, spread_over, survey
from .corrupt import Corrupt, warp
from .distributed import ALONE, DistributedContext
from .loader import Indices, TrainValSplit
from .muon import Muon
from .objectives import anchor_loss, denoising_loss

_WARM_UP_STEPS = 20
_WEIGHT_DECAY = 0.05
# Measuring the latents and writing the files takes about as long as this many steps.
_CLOSING_STEPS = 50
# Reading the loss makes a GPU wait.
_CHECK_EVERY = 20
# A batch of 16 cannot keep more of them busy.
_MOST_THREADS = 8


def training_threads() -> int:
    return min(torch.get_num_threads(), usable_cores(), _MOST_THREADS)


def _architecture(settings: AeSettings, spec: FrameSpec, fixed_camera: bool) -> Architecture:
    keypoints = settings.keypoints
    if keypoints is None:
        # Dense latents of small moving things jump about from frame to frame, and an agent overfits to many of them.
        dense = max(min(2, settings.latent_dim), settings.latent_dim // 8)
        keypoints = (settings.latent_dim - dense) // 2 if fixed_camera else 0
    if 2 * keypoints >= settings.latent_dim:
        raise LatentpilotError(f"{keypoints} keypoints need --latent-dim {2 * keypoints + 1} or more.")
    return Architecture(keypoints, settings.latent_dim - 2 * keypoints, settings.width, spec.depths)


class Trainer:
    """`steps` counts its gradient steps, those before a checkpoint included.

    If `anchored`, the latents stay near those of `start`, and keep its standardisation.
    """

    def __init__(
        self,
        split: TrainValSplit,
        spec: FrameSpec,
        settings: AeSettings,
        start: Encoder | None,
        seed: int,
        device: torch.device,
        context: DistributedContext = ALONE,
        anchored: bool = False,
    ) -> None:
        seed_torch(seed, device)
        self._settings, self._split, self._spec, self._seed, self._context = settings, split, spec, seed, context
        self._anchor = copy.deepcopy(start).to(device) if start and anchored else None
        sample = split.images[spread_over(split.train, 192)]
        self._scene = survey(sample, spec.depths)
        if self._anchor:
            background, fixed = self._anchor.autoencoder().background, self._anchor.info.statistics.fixed_camera
            self._scene = self._scene._replace(background=background, fixed_camera=fixed)
        if start:
            self._model = copy.deepcopy(start.autoencoder()).requires_grad_(True)
        else:
            self._model = Autoencoder(_architecture(settings, spec, self._scene.fixed_camera), spec.hwc[2], spec.seen)
            self._model.contrast.copy_(self._scene.contrast)
        self._model.background.copy_(self._scene.background)
        self._model.to(device)
        self._backdrops = None
        if self._scene.fixed_camera:
            self._backdrops = find_backdrops(self._model.fill(sample), self._model.background)
        self._corrupt = Corrupt(spec.kinds, settings.corruption).to(device)
        # Warping would blend missing depth with its neighbours.
        self._warp = not (self._scene.fixed_camera or spec.depths) and len(split.train) < settings.warp_below
        self._rate, self._ramp = torch.zeros((), device=device), torch.zeros((), device=device)
        self._optimiser = Muon(self._model.parameters(), self._rate, _WEIGHT_DECAY)
        self._clean = split.images[context.share(np.resize(split.train, settings.batch_size))]
        self._loss = torch.zeros((), device=device)
        self._epoch: tuple[int, Indices] = -1, split.train
        self.steps = 0

    def state(self) -> dict[str, Any]:
        model, optimiser = self._model.state_dict(), self._optimiser.state()
        return {"model": model, "optimiser": optimiser, "steps": self.steps, "random": random_state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        self._optimiser.restore(state["optimiser"])
        self.steps = state["steps"]
        set_random_state(state["random"])

    def _batch(self) -> Indices:
        """The order of frames follows from the step count alone, so it needs no checkpoint."""
        size = self._settings.batch_size
        batches = math.ceil(len(self._split.train) / size)
        epoch, position = divmod(self.steps, batches)
        if epoch != self._epoch[0]:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._split.train)
            self._epoch = epoch, np.resize(order, (batches, size))
        return self._context.share(self._epoch[1][position])

    def _step(self) -> None:
        clean = warp(self._clean) if self._warp else self._clean
        self._model.zero_grad()
        code = self._model.encode(self._corrupt(self._model.fill(clean)))
        loss = denoising_loss(self._model, code, clean, self._backdrops, self._ramp)
        if self._anchor:
            loss = loss + anchor_loss(self._anchor, code.latent, clean)
        loss.backward()
        self._context.average_grads(self._model.parameters())
        self._optimiser.step()
        self._loss.copy_(loss.detach())

    def train(self, budget: Budget) -> Iterator[None]:
        """Yields now and then, at moments when the weights are known to be numbers and so are worth saving."""
        context, split, device = self._context, self._split, self._rate.device
        step = Graphed(self._step, device) if context.size == 1 else self._step
        if not context.leads:
            # The weights began alike, but the corruptions must differ.
            seed_torch(int(np.random.default_rng([self._seed, context.rank, self.steps]).integers(2**31)), device)
        begun, first, checks, score = budget.elapsed, self.steps, 0, ""
        done = context.agree(self.steps > 0 and budget.over(self.steps))
        with Progress("train-ae") as progress:
            while not done:
                used = context.agree(budget.used(self.steps))
                self._clean.copy_(split.images[self._batch()])
                self.steps += 1
                self._ramp.fill_(min(1, 2 * used))
                self._rate.fill_(self._settings.learning_rate * min(self.steps / _WARM_UP_STEPS, 1, 1.5 * (1 - used)))
                step()
                if used * 8 >= checks + 1:
                    checks = math.floor(used * 8)
                    score = f", held-out PSNR {psnr(self._model, split.images, spread_over(split.held, 64)):.1f} dB"
                closing = _CLOSING_STEPS * (budget.elapsed - begun) / (self.steps - first)
                late = self.steps > first + _WARM_UP_STEPS and budget.seconds_left < closing
                done = context.agree(budget.over(self.steps) or late)
                progress.update(1.0 if done and not stop_requested() else used, f"{self.steps:,} steps{score}")
                if done or self.steps % _CHECK_EVERY == 0:
                    if not all(tensor.isfinite().all() for tensor in (self._loss, *self._model.parameters())):
                        raise LatentpilotError(
                            "The autoencoder's loss is no longer a number. Try a lower ae.learning_rate."
                        )
                    yield

    def finish(self) -> Encoder:
        model, split = copy.deepcopy(self._model), self._split
        statistics = measure(model, self._scene, split)
        statistics = replace(statistics, ignores_light=self._settings.corruption > 0)
        if self._anchor:
            old = self._anchor.info.statistics
            statistics = replace(statistics, mean=old.mean, std=old.std, motion=old.motion)
        drift = measure_drift(self._spec, split.images, np.union1d(split.moving, split.held), split.length)
        return Encoder(EncoderInfo(self._spec, model.architecture, statistics, split.recipe), model, drift=drift)

    def examples(self, encoder: Encoder) -> list[tuple[str, Tensor]]:
        clean = self._split.images[spread_over(self._split.held, 8)]
        corrupted = self._corrupt(self._model.fill(clean))
        return [("clean", clean), ("corrupted", corrupted), ("rebuilt", encoder.rebuild(encoder.embed(corrupted)))]
