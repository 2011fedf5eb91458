"""The frozen encoder, as agents and users see it."""

from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from ..data.envs.recipe import Recipe
from ..data.errors import LatentpilotError
from ..data.spec import FrameSpec, infer_spec
from ..data.system.stored import Positive, Record
from .drift import Drift
from .models import Architecture, Autoencoder
from .outside.donkey import DonkeyArchitecture, DonkeyAutoencoder
from .outside.module import ModuleArchitecture, ModuleNetwork
from .outside.sb3 import NatureCnn, Sb3Architecture
from .preprocess import Prepare, as_tensor, plain_spec

_BATCH = 128
# A large network's attention maps take tens of megabytes for each frame.
_MODULE_BATCH = 16

# Each maps prepared images to features (n, latent_dim).
OutsideNetwork = NatureCnn | DonkeyAutoencoder | ModuleNetwork


class Statistics(Record, frozen=True):
    """Measured when training ends. `motion` is each standardised latent's usual change from one frame to the next."""

    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    motion: tuple[Positive, ...]
    # These three are known only for latentpilot's own encoders.
    fixed_camera: bool = False
    # On held-out frames, in dB: of the reconstruction, and of the mean training image.
    val_psnr: float = 0.0
    mean_image_psnr: float = 0.0
    # Whether these only stand in, leaving an outside network's features as they are, until train-agent measures them.
    provisional: bool = False
    # Whether train-ae's corruptions taught it to. Nothing is known of an outside encoder, whatever this says.
    ignores_light: bool = True


class EncoderInfo(Record, frozen=True):
    spec: FrameSpec
    architecture: Architecture | Sb3Architecture | DonkeyArchitecture | ModuleArchitecture
    statistics: Statistics
    # The env that its frames came from, so that training an agent there needs no options repeated.
    recipe: Recipe | None = None


class Encoder(nn.Module):
    """Maps one camera's raw frames to standardised latents and, if it `decodes`, back.

    `drift` scores prepared images. It is None unless train-ae or `calibrate_drift` has measured it.
    """

    def __init__(
        self,
        info: EncoderInfo,
        model: Autoencoder | OutsideNetwork,
        name: str = "The encoder",
        drift: Drift | None = None,
    ) -> None:
        super().__init__()
        self.info, self.spec, self.name = info, info.spec, name
        self.latent_dim = info.architecture.latent_dim
        self.keypoints = info.architecture.keypoints if isinstance(info.architecture, Architecture) else 0
        # How its network resizes frames of any size, if it does.
        self.photo = info.architecture.photo if isinstance(info.architecture, ModuleArchitecture) else None
        self.outside = not isinstance(model, Autoencoder)
        self.decodes = isinstance(model, Autoencoder | DonkeyAutoencoder)
        self.prepare = Prepare(info.spec)
        self.model = model.requires_grad_(False)
        ignores_light = info.statistics.ignores_light and not self.outside
        self.drift = drift and Drift(info.spec, drift.centre, drift.axes, ignores_light)
        self.mean = nn.Buffer(torch.tensor(info.statistics.mean), persistent=False)
        self.std = nn.Buffer(torch.tensor(info.statistics.std), persistent=False)
        self.to(next(model.parameters(), self.mean).device)

    @property
    def label(self) -> str:
        """Its kind and frames, such as "sb3 84x84x4", by which a preset can apply to it."""
        return f"{self.info.architecture.__struct_config__.tag} {'x'.join(map(str, self.spec.hwc))}"

    def forward(self, frames: Tensor) -> Tensor:
        """Raw frames (n, H, W, C), on the CPU, to latents (n, latent_dim) on the encoder's device."""
        return self.embed(self.prepare(frames))

    def embed(self, images: Tensor) -> Tensor:
        """Prepared images (n, C, h, w) in 0..1 to latents."""
        features = self.model.encode(images).latent if isinstance(self.model, Autoencoder) else self.model(images)
        return (features - self.mean) / self.std

    def rebuild(self, latents: Tensor) -> Tensor:
        """Latents to images (n, C, h, w) in 0..1."""
        if not isinstance(self.model, Autoencoder | DonkeyAutoencoder):
            raise LatentpilotError(f"{self.name} has no decoder. latentpilot inspect shows the nearest frames instead.")
        return self.model.decode(latents.to(self.mean.device) * self.std + self.mean).clamp(0, 1)

    def encode(self, frames: ArrayLike) -> NDArray[np.float32]:
        """Raw frames, from the env or a dataset, to standardised latents (n, latent_dim)."""
        frames, encoder, spec = np.asarray(frames), self, self.spec
        if self.outside and frames.shape[1:] not in (spec.shape, spec.hwc):
            # It knows its frames' size, but not the layout in which this env gives them.
            given = infer_spec(frames.shape[1:], frames.dtype) or spec
            encoder = self.for_camera(given)
            spec = given if encoder.spec.same_frames(given) else spec
        parts = batches(spec.channels_last(frames), _MODULE_BATCH if isinstance(self.model, ModuleNetwork) else _BATCH)
        latents = [encoder(as_tensor(part)).cpu().numpy() for part in parts]
        return np.concatenate(latents) if latents else np.empty((0, self.latent_dim), np.float32)

    def decode(self, latents: ArrayLike) -> NDArray[Any]:
        """Latents (n, latent_dim) to images (n, h, w, C) after crop and resize, in the frames' own dtype and units."""
        latents = np.asarray(latents, np.float32)
        if latents.shape[1:] != (self.latent_dim,):
            raise LatentpilotError(f"Expected latents shaped (n, {self.latent_dim}), but got {latents.shape}.")
        images = [self.prepare.restore(self.rebuild(as_tensor(part))) for part in batches(latents, _BATCH)]
        return np.concatenate(images) if images else np.empty((0, *self.spec.seen, self.spec.hwc[2]), self.spec.dtype)

    def for_camera(self, spec: FrameSpec) -> "Encoder":
        """This encoder or, if its network resizes whatever it gets, one with the same network for these frames."""
        if self.photo and spec.dtype == "uint8" and spec.hwc[2] in (1, 3) and not self.spec.same_frames(spec):
            plain = plain_spec(spec.shape, spec.layout, spec.dtype)
            return Encoder(replace(self.info, spec=plain), self.model, self.name).to(self.mean.device)
        return self

    def check_camera(self, spec: FrameSpec, key: str, source: str) -> None:
        """Refuse frames of another size or type than those that this encoder learned from."""
        if self.spec.same_frames(spec):
            return
        takes = f"was trained on {self.spec}"
        advice = "Train one for this camera, with latentpilot collect and then latentpilot train-ae."
        if self.photo:
            takes = "takes grey or RGB (uint8)" if self.info.statistics.provisional else f"takes {self.spec}"
        elif self.outside:
            advice = "Wrap the env as it was for that training, or set env.stack or env.atari: docs/outside-encoders.md"
        raise LatentpilotError(f'{self.name} {takes} frames, but "{key}" in {source} is {spec}.\n{advice}')

    def autoencoder(self) -> Autoencoder:
        """The network to fine-tune."""
        if not isinstance(self.model, Autoencoder):
            raise LatentpilotError(
                f"{self.name} was not made by train-ae, so it cannot be fine-tuned. Leave out --from, "
                "or give it to train-agent as it is."
            )
        return self.model


def batches(rows: NDArray[Any], size: int) -> list[NDArray[Any]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
