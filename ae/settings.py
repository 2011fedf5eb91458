"""The `ae.*` settings."""

from typing import Annotated

from msgspec import Meta

from ..data.spec import Crop, Kind, Size
from ..data.system.stored import Count, Fraction, Natural, NonNegative, Positive, Record

# Each of the loss's two shifts takes a quarter of a batch.
LEAST_BATCH = 4


class AeSettings(Record, frozen=True):
    """How an autoencoder is trained. With neither `steps` nor `minutes`, it trains for one minute."""

    latent_dim: Count = 32
    # Each takes two of the latents. None spends all but a few so if the camera is fixed, and none if it moves.
    keypoints: Natural | None = None
    key: str | None = None
    crop: Crop = (0, 0, 0, 0)
    size: Size | None = None
    # By camera. These win over `crop` and `size`.
    crops: dict[str, Crop] = {}  # noqa: RUF012 (msgspec copies it)
    sizes: dict[str, Size] = {}  # noqa: RUF012
    # What each channel holds, by camera, where the frames mislead.
    kinds: dict[str, tuple[Kind, ...]] = {}  # noqa: RUF012
    shared: bool = False
    steps: Count | None = None
    minutes: Positive | None = None
    width: Count = 32
    batch_size: Annotated[int, Meta(ge=LEAST_BATCH)] = 16
    learning_rate: Positive = 5e-3
    # Scales the share of frames that get each corruption; 0 trains a plain autoencoder.
    corruption: NonNegative = 1.0
    # A moving camera with fewer frames than this is also shown slightly warped ones, lest it learn them by heart.
    warp_below: Natural = 3000
    validation: Fraction = 0.05
    cache_mb: Natural = 600
    checkpoint_seconds: Positive = 20.0
