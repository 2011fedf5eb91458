"""The latest frames that an agent saw, beside the policy inputs that were made of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ae.onnx_runtime import onnx_encoder
from .agent.policy_input import PolicyInput

_BATCH = 128


class Tape:
    """A ring of at most `most` moments and `room` bytes. Moments are numbered for ever; `count` is the next one's."""

    def __init__(self, most: int, room: int) -> None:
        self._size, self._room, self.count = most, room, 0
        self._frames: dict[str, NDArray[Any]] = {}

    def _allocate(self, frames: Mapping[str, NDArray[Any]], vectors: NDArray[Any]) -> None:
        each = vectors[0].nbytes + sum(batch[0].nbytes for batch in frames.values())
        self._size = size = max(_BATCH, min(self._size, self._room // each))
        # Zeros take no memory until they are written.
        self._frames = {key: np.zeros((size, *batch.shape[1:]), batch.dtype) for key, batch in frames.items()}
        self._vectors = np.zeros((size, vectors.shape[1]), np.float32)
        # The moment before each, which at an episode's start is itself; and each env's latest.
        self._earlier, self._latest = np.zeros(size, np.int64), np.zeros(len(vectors), np.int64)

    def add(
        self, shrunk: Mapping[str, Tensor], vectors: NDArray[Any], fresh: NDArray[np.bool_], ended: Sequence[int]
    ) -> None:
        """One row for each env, and then the last moment of each env in `ended`. The first call follows a reset."""
        frames = {key: batch.permute(0, 2, 3, 1).numpy() for key, batch in shrunk.items()}
        if not self._frames:
            self._allocate(frames, vectors)
        moments = np.arange(self.count, self.count + len(vectors))
        slots, earlier = moments % self._size, np.concatenate([self._latest, self._latest[ended]])
        for key, batch in frames.items():
            self._frames[key][slots] = batch
        self._vectors[slots], self._earlier[slots] = vectors, np.where(fresh, moments, earlier)
        self._latest, self.count = moments[: len(self._latest)], self.count + len(vectors)

    def moments(self, since: int = 0) -> NDArray[np.int64]:
        return np.arange(max(since, self.count - self._size), self.count)

    def frames(self, key: str, moments: NDArray[np.int64]) -> Tensor:
        """As `Prepare.shrink` gave them."""
        return torch.from_numpy(self._frames[key][moments % self._size]).permute(0, 3, 1, 2)

    @torch.no_grad()
    def redo(self, inputs: PolicyInput) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Make each moment's input anew, with other encoders of the same size. Returns the old ones and the new."""
        moments = self.moments()
        latents = torch.cat(
            [
                inputs.latent(
                    {key: onnx_encoder(each)(self.frames(key, part)) for key, each in inputs.encoders.items()}
                )
                for part in np.split(moments, range(_BATCH, len(moments), _BATCH))
            ]
        )
        chain, slots = [moments], moments % self._size
        for _ in range(inputs.history - 1):
            # What came before the oldest moments is gone, so they look like the start of an episode.
            earlier = self._earlier[chain[-1] % self._size]
            chain.append(np.where(earlier >= moments[0], earlier, chain[-1]))
        recent = latents[torch.from_numpy(np.stack(chain, 1) - moments[0])]
        seen, old = torch.cat([latents, inputs.changes(recent)], 1).cpu().numpy(), self._vectors[slots]
        self._vectors[slots, : seen.shape[1]] = seen
        return old, self._vectors[slots]
