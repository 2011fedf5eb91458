"""An encoder and one camera of a dataset, behind one face whether or not there is a decoder."""

import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from ...data.dataset.reader import Dataset
from ...data.errors import LatentpilotError
from ...data.system.files import PathLike
from ..encoder import Encoder
from ..preprocess import Prepare, as_tensor
from ..store import encoders_for, load_encoders
from ..training.loader import FrameLoader, Indices

Latents = NDArray[np.float32]
Change = Callable[[Tensor], Tensor]

_BATCH = 64
_BATCH_VALUES = 1 << 23
_CACHE_BYTES = 300 << 20
_MAX_LATENT_DIM = 4096
# Large frames are sampled more thinly, so that reading and encoding each take a few seconds.
_READ_BYTES = 1_200_000_000
_ENCODED_VALUES = 80_000_000


class Encodes(Protocol):
    def encode(self, frames: NDArray[Any], /) -> Any: ...


# The last two take raw frames (n, H, W, C), and give one array or tensor of latents (n, latent_dim).
AnyEncoder = Encoder | PathLike | Encodes | Callable[[NDArray[Any]], Any]


class Subject:
    """`autoencoder` is None for an encoder that only encodes."""

    def __init__(
        self, encoder: AnyEncoder, dataset: Dataset | PathLike, key: str | None = None, device: str = "cpu"
    ) -> None:
        self.dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        if isinstance(encoder, str | os.PathLike):
            encoder, key = _load(encoder, self.dataset, key, device)
        self.key = self.dataset.camera(key)
        self.camera = self.dataset.cameras[self.key]
        if isinstance(encoder, Encoder):
            encoder = encoders_for({self.key: self.camera}, encoder, str(self.dataset))[self.key]
        self.autoencoder = encoder if isinstance(encoder, Encoder) and encoder.decodes else None
        # What it scored when train-ae made it.
        self.trained = encoder.info.statistics if isinstance(encoder, Encoder) and not encoder.outside else None
        self._function: Any = getattr(encoder, "encode", encoder)
        self.name = (
            encoder.name if isinstance(encoder, Encoder) else getattr(encoder, "__name__", type(encoder).__name__)
        )
        if self.autoencoder:
            prepare = self.autoencoder.prepare
        elif callable(self._function):
            prepare = Prepare(self.camera.viewed((0, 0, 0, 0), None))
        else:
            raise LatentpilotError(
                f"A {type(encoder).__name__} is not an encoder. Give a path, a function of frames, "
                "or an object with an encode method."
            )
        self.spec = prepare.spec
        self._whole = Prepare(replace(self.camera, crop=(0, 0, 0, 0), size=None))
        self._feed = FrameLoader(self.dataset, self.key, prepare, _CACHE_BYTES)
        # The numbers in one of the images that the encoder is handed, or in what it enlarges them to.
        self._enlarged = 3 * int(np.prod(encoder.photo.crop)) if isinstance(encoder, Encoder) and encoder.photo else 0
        handed = int(np.prod(self.spec.seen if self.autoencoder else self.camera.hwc[:2])) * self.spec.hwc[2]
        self.input_size = max(handed, self._enlarged)

    @property
    def affordable_frames(self) -> int:
        frame_bytes = int(np.prod(self.camera.hwc)) * np.dtype(self.camera.dtype).itemsize
        # With no decoder each frame is read twice: for the encoder, and to be measured.
        read = _READ_BYTES // (frame_bytes if self.autoencoder else 2 * frame_bytes)
        values = max(int(np.prod(self.spec.seen)) * self.spec.hwc[2], self._enlarged)
        return max(1, min(read, _ENCODED_VALUES // values))

    def batches(self, count: int) -> list[slice]:
        size = int(np.clip(_BATCH_VALUES // self.input_size, 1, _BATCH))
        return [slice(start, start + size) for start in range(0, count, size)]

    def images(self, indices: Indices) -> Tensor:
        """Frames after crop and resize: (n, C, h, w) in 0..1, on the CPU."""
        return self._feed[indices].cpu()

    def encode(self, indices: Indices, change: Change | None = None) -> Latents:
        """The latents of these frames, or of what `change` makes of them."""
        parts = [indices[part] for part in self.batches(len(indices))]
        return np.concatenate(
            [self._embed(change(self._inputs(at))) if change else self._encode_clean(at) for at in parts]
        )

    def show_change(self, indices: Indices, change: Change) -> tuple[Tensor, Latents]:
        """Changed images as `images` gives them, with their latents."""
        changed = change(self._inputs(indices))
        return torch.nn.functional.interpolate(changed, self.spec.seen, mode="area"), self._embed(changed)

    def _inputs(self, indices: Indices) -> Tensor:
        if self.autoencoder:
            return self.images(indices)
        return self._whole(as_tensor(self.dataset.frames(indices, self.key)))

    def _encode_clean(self, indices: Indices) -> Latents:
        if self.autoencoder:
            return self._embed(self.images(indices))
        return self._call(self.dataset.frames(indices, self.key))

    @torch.no_grad()
    def _embed(self, inputs: Tensor) -> Latents:
        if self.autoencoder:
            return self._checked(self.autoencoder.embed(inputs.to(self.autoencoder.prepare.low.device)), len(inputs))
        return self._call(self._whole.restore(inputs))

    @torch.no_grad()
    def _call(self, frames: NDArray[Any]) -> Latents:
        return self._checked(self._function(frames), len(frames))

    def _checked(self, output: Any, count: int) -> Latents:
        latents = np.array(output.float().cpu().numpy() if isinstance(output, Tensor) else output, np.float32)
        if latents.ndim != 2 or len(latents) != count or not 0 < latents.shape[1] <= _MAX_LATENT_DIM:
            raise LatentpilotError(
                f"{self.name} turned {count} frames into an array of shape {latents.shape}. "
                f"It must give ({count}, latent_dim), with at most {_MAX_LATENT_DIM} numbers for each frame."
            )
        if not np.isfinite(latents).all():
            raise LatentpilotError(f"{self.name} gives NaN or infinite latents for {self.dataset}. Train it again.")
        return latents


def _load(path: PathLike, dataset: Dataset, key: str | None, device: str) -> tuple[Encoder, str]:
    """A file's encoder for a camera. A lone encoder serves any, and names its own if the user names none."""
    found = load_encoders(path, device)
    shared = [name for name in found if name in dataset.cameras]
    key = dataset.camera(shared[0] if key is None and len(shared) == 1 else key)
    if len(found) > 1 and key not in found:
        raise LatentpilotError(f'{path} holds encoders for {", ".join(found)}, but none for "{key}" in {dataset}.')
    return found.get(key) or next(iter(found.values())), key
