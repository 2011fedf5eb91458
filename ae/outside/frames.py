"""The frames that an outside network takes."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import DTypeLike

from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec, Layout, infer_spec


def plain_spec(shape: tuple[int, ...], layout: Layout | None, dtype: DTypeLike) -> FrameSpec:
    """Frames that reach the network whole: uint8 divided by 255, and any other dtype as it is."""
    spec = infer_spec(shape, dtype, layout)
    if spec is None:
        raise LatentpilotError(f"An array of shape {shape} is not an image, so it cannot be one frame.")
    channels = spec.hwc[2]
    if np.dtype(dtype) == np.uint8:
        return spec
    return replace(spec, kinds=("other",) * channels, low=(0.0,) * channels, high=(1.0,) * channels)
