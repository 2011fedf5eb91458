"""An encoder and one camera of a dataset, a bounded sample of its frames, and what their latents look like."""

import math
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
from ..encoder import Encoder, batches
from ..preprocess import Prepare, as_tensor
from ..store import encoders_for, load_encoders
from ..training.calibrate import spread_over
from ..training.loader import FrameLoader, Indices, hold_out

Latents = NDArray[np.float32]
Change = Callable[[Tensor], Tensor]

_MIN_FRAMES = 16
_HELD_OUT = 0.25
_BATCH, _BATCH_VALUES = 64, 1 << 23
_CACHE_BYTES = 300 << 20
_MAX_LATENT_DIM = 4096
# Large frames are sampled more thinly, so that reading and encoding each take a few seconds.
_READ_BYTES, _ENCODED_VALUES = 1_200_000_000, 80_000_000
# A dimension is dead below this standard deviation: in the units of train-ae, or else as a share of the largest.
_DEAD, _DEAD_SHARE = 0.05, 1e-3
_NEIGHBOURS = 10
_ENDS = (0.02, 0.98)
# Bounds the images that are decoded, however wide the latent.
_DECODED = 256


class Encodes(Protocol):
    def encode(self, frames: NDArray[Any], /) -> Any: ...


# The last two take raw frames (n, H, W, C), and give one array or tensor of latents (n, latent_dim).
AnyEncoder = Encoder | PathLike | Encodes | Callable[[NDArray[Any]], Any]


class Subject:
    """One face for any encoder. `autoencoder` is None for one that only encodes, and `path` for one with no file."""

    def __init__(self, encoder: AnyEncoder, dataset: Dataset | PathLike, key: str | None, device: str) -> None:
        self.dataset = dataset = dataset if isinstance(dataset, Dataset) else Dataset(os.path.expanduser(dataset))
        self.path, given = None, encoder
        if isinstance(encoder, str | os.PathLike):
            self.path = os.path.expanduser(encoder)
            found = load_encoders(self.path, device)
            # A lone encoder serves any camera, and names its own if the user names none.
            shared = [name for name in found if name in dataset.cameras]
            key = shared[0] if key is None and len(shared) == 1 else key
            given = found if len(found) > 1 else next(iter(found.values()))
        self.key = key = dataset.camera(key)
        self.camera = camera = dataset.cameras[key]
        ours = encoders_for({key: camera}, given, str(dataset))[key] if isinstance(given, Encoder | dict) else None
        self.autoencoder = ours if ours and ours.decodes else None
        # What it scored when train-ae made it.
        self.trained = ours.info.statistics if ours and not ours.outside else None
        self.name = ours.name if ours else getattr(encoder, "__name__", type(encoder).__name__)
        self._function: Any = getattr(ours or encoder, "encode", encoder)
        if not callable(self._function):
            raise LatentpilotError(
                f"A {type(encoder).__name__} is not an encoder. Give a path, a function of frames, "
                "or an object with an encode method."
            )
        prepare = self.autoencoder.prepare if self.autoencoder else Prepare(camera.viewed((0, 0, 0, 0), None))
        self.spec, self._whole = prepare.spec, Prepare(replace(camera, crop=(0, 0, 0, 0), size=None))
        self._loader = FrameLoader(dataset, key, prepare, _CACHE_BYTES)
        raw, seen = math.prod(camera.hwc), math.prod(self.spec.seen) * camera.hwc[2]
        enlarged = 3 * math.prod(ours.photo.crop) if ours and ours.photo else 0
        # The numbers in one of the images that the encoder is handed, or in what it enlarges them to.
        self.input_size = max(seen if self.autoencoder else raw, enlarged)
        # With no decoder each frame is read twice: for the encoder, and to be measured.
        read = raw * np.dtype(camera.dtype).itemsize * (1 if self.autoencoder else 2)
        self.affordable_frames = max(1, min(_READ_BYTES // read, _ENCODED_VALUES // max(seen, enlarged)))

    def batches(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        return batches(rows, int(np.clip(_BATCH_VALUES // self.input_size, 1, _BATCH)))

    def images(self, indices: Indices) -> Tensor:
        """Frames after crop and resize: (n, C, h, w) in 0..1, on the CPU."""
        return self._loader[indices].cpu()

    def encode(self, indices: Indices, change: Change | None = None) -> Latents:
        """The latents of these frames, or of what `change` makes of them."""
        if change:
            return np.concatenate([self.changed(part, change)[1] for part in self.batches(indices)])
        read = self.images if self.autoencoder else lambda part: self.dataset.frames(part, self.key)
        return np.concatenate([self._latents(read(part)) for part in self.batches(indices)])

    def changed(self, indices: Indices, change: Change) -> tuple[Tensor, Latents]:
        """Changed images as `images` gives them, with their latents."""
        if self.autoencoder:
            return (images := change(self.images(indices))), self._latents(images)
        whole = change(self._whole(as_tensor(self.dataset.frames(indices, self.key))))
        images = torch.nn.functional.interpolate(whole, self.spec.seen, mode="area")
        return images, self._latents(self._whole.restore(whole))

    @torch.no_grad()
    def _latents(self, inputs: Any) -> Latents:
        """Of an autoencoder's images, or of any other encoder's raw frames."""
        model, count = self.autoencoder, len(inputs)
        output = model.embed(inputs.to(model.mean.device)) if model else self._function(inputs)
        latents = np.array(output.float().cpu().numpy() if isinstance(output, Tensor) else output, np.float32)
        if latents.ndim != 2 or len(latents) != count or not 0 < latents.shape[1] <= _MAX_LATENT_DIM:
            raise LatentpilotError(
                f"{self.name} turned {count} frames into an array of shape {latents.shape}. "
                f"It must give ({count}, latent_dim), with at most {_MAX_LATENT_DIM} numbers for each frame."
            )
        if not np.isfinite(latents).all():
            raise LatentpilotError(f"{self.name} gives NaN or infinite latents for {self.dataset}. Train it again.")
        return latents

    def label(self, dim: int) -> str:
        """A dimension's number, and which keypoint's coordinate it is, if any."""
        points = self.autoencoder.keypoints if self.autoencoder else 0
        return f"{dim} ({'xy'[dim // points]}{dim % points})" if dim < 2 * points else str(dim)


class Sample:
    """Rows count within the sample: `latents[row]` belongs to the dataset's frame `indices[row]`."""

    def __init__(self, subject: Subject, frames: int, seed: int = 0) -> None:
        self.subject, dataset, rng = subject, subject.dataset, np.random.default_rng(seed)
        if len(dataset) < _MIN_FRAMES:
            raise LatentpilotError(f"{dataset} holds {len(dataset)} frames. Record at least {_MIN_FRAMES}.")
        # Frames come in consecutive pairs, because actions and speeds show only in a change.
        pairs = len(dataset) // 2
        first = 2 * rng.choice(pairs, min(pairs, max(frames, _MIN_FRAMES) // 2), replace=False)
        self.indices: Indices = np.sort(np.concatenate([first, first + 1]))
        self.rows, self.episode = np.arange(len(self)), dataset.episode[self.indices]
        self.held = np.isin(self.rows, hold_out(self.episode, _HELD_OUT, rng)[1])
        self.latents = subject.encode(self.indices)
        self.std = self.latents.std(0, dtype=float)
        rounding = 1e-5 * np.abs(self.latents).max(0)
        self.alive = self.std > np.maximum(rounding, _DEAD if subject.trained else _DEAD_SHARE * self.std.max())
        self.standard = self.standardise(self.latents)

    def __len__(self) -> int:
        return len(self.indices)

    def standardise(self, latents: Latents) -> NDArray[np.float64]:
        """In standard deviations from the sample's mean; dead dimensions are 0."""
        return (latents - self.latents.mean(0)) / np.where(self.alive, self.std, np.inf)

    def spread(self, count: int) -> Indices:
        return spread_over(self.rows, count)

    def images(self, rows: Indices) -> Tensor:
        return self.subject.images(self.indices[rows])

    @torch.no_grad()
    def draw(self, latents: Latents, apart_from: Indices | None = None) -> Tensor:
        """Decode latents or, with no decoder, find the frames whose latents are nearest.

        `apart_from` gives each latent's own row. That frame and those just around it would match trivially.
        """
        if model := self.subject.autoencoder:
            return torch.cat([model.rebuild(as_tensor(part)).cpu() for part in self.subject.batches(latents)])
        distance = (self.standard**2).sum(1) - 2 * self.standardise(latents) @ self.standard.T
        if apart_from is not None:
            gap = np.abs(self.indices[apart_from, None] - self.indices)
            distance[gap <= min(_NEIGHBOURS, len(self) // 4)] = np.inf
        return self.images(distance.argmin(1))

    def compare(self, rows: Indices) -> tuple[Tensor, Tensor]:
        """Frames, and what their latents look like."""
        return self.images(rows), self.draw(self.latents[rows], rows)

    def traverse(self, row: int, dim: int, steps: int) -> Tensor:
        """One dimension from low to high: decoded around a frame or, with no decoder, as frames with those values."""
        if not self.subject.autoencoder:
            return self.images(self.latents[:, dim].argsort()[(np.linspace(*_ENDS, steps) * len(self)).astype(int)])
        latents, (low, high) = np.repeat(self.latents[[row]], steps, 0), np.quantile(self.latents[:, dim], _ENDS)
        latents[:, dim] = np.linspace(low, high, steps)
        return self.draw(latents)

    def effects(self) -> dict[int, float]:
        """How much the image (0..1) changes, as RMS, when each dimension crosses its usual range. The most first."""
        if self.subject.autoencoder:
            rows = self.spread(int(np.clip(_DECODED // (2 * len(self.alive)), 1, 4)))
            changes = ([self.traverse(row, dim, 2).diff(dim=0) for row in rows] for dim in range(len(self.alive)))
            squares = np.array([float(torch.cat(parts).square().mean()) for parts in changes])
        else:
            # With nothing to decode, take the image's linear trend along the dimension, over four standard deviations.
            pixels = self.images(rows := self.spread(_DECODED)).flatten(1).numpy()
            pixels = pixels[:, :: 1 + pixels.shape[1] // 4096]
            squares = ((4 * self.standard[rows].T @ (pixels - pixels.mean(0)) / len(rows)) ** 2).mean(1)
        return {int(dim): math.sqrt(squares[dim]) for dim in np.argsort(-squares, kind="stable")}
