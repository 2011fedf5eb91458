"""One drift score for all of an agent's cameras."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...ae.device import torch_threads
from ...ae.encoder import Encoder
from ...ae.preprocess import as_tensor
from ...data.schema import Observation, Schema

# The threshold of every drift score.
LOST = 1.0
NO_DRIFT = (
    "There is no drift score, as the encoder is not from train-ae or is from an older one. "
    "latentpilot.ae.calibrate_drift adds it: see docs/export.md."
)


class DriftDetector(nn.Module):
    """Raw frames (n, H, W, C), by camera, to the drift (n,) of the camera that has the most."""

    def __init__(self, scorers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._keys, self._scorers = list(scorers), nn.ModuleList(scorers.values())

    @classmethod
    def over(cls, encoders: Mapping[str, Encoder]) -> "DriftDetector | None":
        """None unless every camera has a score: one that could be covered unnoticed would make the rest mislead."""
        scorers = {key: nn.Sequential(e.prepare, e.drift) for key, e in encoders.items() if e.drift}
        return cls(scorers) if scorers and len(scorers) == len(encoders) else None

    def forward(self, frames: Mapping[str, Tensor]) -> Tensor:
        scores = [scorer(frames[key]) for key, scorer in zip(self._keys, self._scorers, strict=True)]
        return torch.stack(scores).amax(0) if len(scores) > 1 else scores[0]

    def score(self, schema: Schema, observation: Observation) -> float:
        """For one observation, as `Schema.select` gives it."""
        frames = {key: as_tensor(schema.cameras[key].channels_last(observation[key][None])) for key in self._keys}
        with torch_threads(1), torch.inference_mode():
            return float(self(frames))
