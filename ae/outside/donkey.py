"""The autoencoder in an aae-train-donkeycar .pkl."""

from functools import partial
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace
from torch import Tensor, nn

from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec
from ...data.system.stored import Count, Record
from ..preprocess import plain_spec
from .weights import filled, read_weights

_KIND = "an aae-train-donkeycar autoencoder"
# The file records neither the camera, nor that its lower rows are kept, nor that they are BGR.
_CAMERA, _SEEN = (120, 160, 3), (80, 160, 3)
_CHANNELS = (3, 16, 32, 64, 128)
_GRID = (128, 3, 8)


class DonkeyArchitecture(Record, frozen=True, tag="donkey"):
    latent_dim: Count


class DonkeyAutoencoder(nn.Module):
    """Takes and gives RGB images (n, 3, 80, 160) in 0..1. Its layers work in BGR."""

    def __init__(self, architecture: DonkeyArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder, self.decoder = nn.Sequential(), nn.Sequential()
        for inputs, outputs in pairwise(_CHANNELS):
            self.encoder.extend([nn.Conv2d(inputs, outputs, 4, 2), nn.ReLU()])
        for (inputs, outputs), kernel in zip(pairwise(_CHANNELS[::-1]), (4, 4, 5, 4), strict=True):
            self.decoder.extend([nn.ConvTranspose2d(inputs, outputs, kernel, 2), nn.ReLU()])
        self.decoder[-1] = nn.Sigmoid()
        flat = _GRID[0] * _GRID[1] * _GRID[2]
        self.encode_linear = nn.Linear(flat, architecture.latent_dim)
        self.decode_linear = nn.Linear(architecture.latent_dim, flat)

    def forward(self, images: Tensor) -> Tensor:
        return self.encode_linear(self.encoder(images.flip(1)).flatten(1))

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(self.decode_linear(latents).unflatten(1, _GRID)).flip(1)


def read_donkey(path: Path) -> tuple[FrameSpec, DonkeyAutoencoder]:
    saved = read_weights(path, path, _KIND)
    try:
        weights, data = saved["state_dict"], saved["data"]
        size, seen, mode = int(data["z_size"]), tuple(data["input_dimension"]), data["normalization_mode"]
    except (LookupError, TypeError, ValueError) as error:
        raise LatentpilotError(f"{path} is not {_KIND}: it lacks the state_dict and data of one.") from error
    if (seen, mode) != (_SEEN, "rl"):
        raise LatentpilotError(
            f"{path} takes {seen} images in the mode {mode!r}, and does not say how a frame becomes one. Only "
            f"{_SEEN} in the mode 'rl' is known. Give your own network to latentpilot.ae.module_encoder."
        )
    spec = replace(plain_spec(_CAMERA, "HWC", "uint8"), crop=(_CAMERA[0] - _SEEN[0], 0, 0, 0))
    return spec, filled(partial(DonkeyAutoencoder, DonkeyArchitecture(size)), weights, "", path)
