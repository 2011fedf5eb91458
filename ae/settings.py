"""The `ae.*` settings."""

from typing import Any

from ..data.spec import Crop, Size
from ..data.stored import Count, Fraction, Natural, NonNegative, Positive, Record


class AeSettings(Record, frozen=True):
    """How an autoencoder is trained. With neither `steps` nor `minutes`, it trains for one minute."""

    latent_dim: Count = 32
    # Each takes two of the latents. None gives a fixed camera as many as fit in three quarters, a moving one none.
    keypoints: Natural | None = None
    key: str | None = None
    crop: Crop = (0, 0, 0, 0)
    size: Size | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    width: Count = 32
    batch_size: Count = 32
    learning_rate: Positive = 2e-3
    # Scales the share of frames that get each corruption; 0 trains a plain autoencoder.
    corruption: NonNegative = 1.0
    validation: Fraction = 0.05
    cache_mb: Natural = 600
    x: dict[str, Any] = {}
