"""The frozen encoder, as agents and users see it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from ..data.envs.recipe import Recipe
from ..data.errors import LatentpilotError
from ..data.spec import FrameSpec
from ..data.stored import Positive, Record
from .models import Architecture, Autoencoder
from .prepare import Prepare, as_tensor

_BATCH = 128


class Statistics(Record, frozen=True):
    """Measured when training ends. `motion` is each standardised latent's usual change from one frame to the next."""

    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    motion: tuple[Positive, ...]
    fixed_camera: bool
    # On held-out frames, in dB: of the reconstruction, and of the mean training image.
    val_psnr: float
    mean_image_psnr: float


class EncoderInfo(Record, frozen=True):
    spec: FrameSpec
    architecture: Architecture
    statistics: Statistics
    # The env that its frames came from, so that training an agent there needs no options repeated.
    recipe: Recipe | None = None


class Encoder(nn.Module):
    """Maps one camera's raw frames to standardised latents, and back."""

    mean: Tensor
    std: Tensor

    def __init__(self, info: EncoderInfo, model: Autoencoder, name: str = "The encoder") -> None:
        super().__init__()
        self.info, self.spec, self.name = info, info.spec, name
        self.latent_dim = info.architecture.latent_dim
        self.prepare = Prepare(info.spec)
        self.model = model.requires_grad_(False)
        self.register_buffer("mean", torch.tensor(info.statistics.mean), persistent=False)
        self.register_buffer("std", torch.tensor(info.statistics.std), persistent=False)
        self.to(model.background.device)

    def forward(self, frames: Tensor) -> Tensor:
        """Raw frames (n, H, W, C), on the CPU, to latents (n, latent_dim) on the encoder's device."""
        return self.embed(self.prepare(frames))

    def embed(self, images: Tensor) -> Tensor:
        """Prepared images (n, C, h, w) in 0..1 to latents."""
        return (self.model.encode(images).latent - self.mean) / self.std

    def rebuild(self, latents: Tensor) -> Tensor:
        """Latents to images (n, C, h, w) in 0..1."""
        return self.model.decode(latents.to(self.mean.device) * self.std + self.mean).clamp(0, 1)

    def encode(self, frames: ArrayLike) -> NDArray[np.float32]:
        """Raw frames, from the env or a dataset, to standardised latents (n, latent_dim)."""
        frames = self.spec.channels_last(np.asarray(frames))
        latents = np.empty((len(frames), self.latent_dim), np.float32)
        for part in _batches(len(frames)):
            latents[part] = self(as_tensor(frames[part])).cpu().numpy()
        return latents

    def decode(self, latents: ArrayLike) -> NDArray[Any]:
        """Latents (n, latent_dim) to images (n, h, w, C) after crop and resize, in the frames' own dtype and units."""
        latents = np.asarray(latents, np.float32)
        if latents.shape[1:] != (self.latent_dim,):
            raise LatentpilotError(f"Expected latents shaped (n, {self.latent_dim}), but got {latents.shape}.")
        images = np.empty((len(latents), *self.spec.seen, self.spec.hwc[2]), self.spec.dtype)
        for part in _batches(len(latents)):
            images[part] = self.prepare.restore(self.rebuild(as_tensor(latents[part])))
        return images

    def check_camera(self, spec: FrameSpec, key: str, source: str) -> None:
        """Refuse frames of another size or type than those that this encoder learned from."""
        if not self.spec.same_frames(spec):
            raise LatentpilotError(
                f'{self.name} was trained on {self.spec} frames, but "{key}" in {source} is {spec}.\n'
                "Train one for this camera, with latentpilot collect and then latentpilot train-ae."
            )


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, count, _BATCH))
