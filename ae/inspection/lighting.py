"""Changes of light that training never uses, for float images (..., H, W, C) in 0..1.

Env workers apply them too, so this file does not import torch.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.floating]


def _squared_distance(images: Images, x: float, y: float) -> Images:
    """(H, W, 1): from a point, with both axes running from -1 to 1."""
    down, across = (np.linspace(-1, 1, side, dtype=images.dtype) for side in images.shape[-3:-1])
    return ((across - x) ** 2 + (down[:, None] - y) ** 2)[..., None]


LIGHTS: dict[str, Callable[[Images], Images]] = {
    "gamma 0.6": lambda images: images.clip(0, 1) ** 0.6,
    "gamma 1.6": lambda images: images.clip(0, 1) ** 1.6,
    "vignette": lambda images: (images * (1 - 0.3 * _squared_distance(images, 0, 0))).clip(0, 1),
    "glare": lambda images: (images + 0.4 * np.exp(-_squared_distance(images, 0.3, 0.2) / 0.3)).clip(0, 1),
}
