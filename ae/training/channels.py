"""Settles, from the frames themselves, what each channel holds and which range matters."""

from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...data.dataset.reader import Dataset
from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec, Kind, usual_kinds

_SAMPLE_NUMBERS = 8 << 20
_SAMPLE_FRAMES = 256
# A picture has more shades than this, and a mask has fewer.
_SHADES = 32
# Depth's range starts this share of its span below the nearest reading, which leaves 0 free for "no reading".
_MARGIN = 0.1


def settle(dataset: Dataset, key: str, kinds: tuple[Kind, ...] | None) -> FrameSpec:
    """A camera's spec. `kinds` overrules what the frames suggest."""
    spec = dataset.cameras[key]
    if kinds is not None and len(kinds) != spec.hwc[2]:
        raise LatentpilotError(f'ae.kinds names {len(kinds)} channels for "{key}", which has {spec.hwc[2]}.')
    if kinds is None and spec.dtype == "uint8" and spec.hwc[2] <= 3:
        return spec
    count = int(np.clip(_SAMPLE_NUMBERS // np.prod(spec.hwc), 8, _SAMPLE_FRAMES))
    frames = dataset.frames(np.linspace(0, len(dataset) - 1, count).astype(int), key)
    planes = [plane[np.isfinite(plane)].astype(np.float32) for plane in np.moveaxis(frames, 3, 0)]
    kinds = kinds or _kinds(spec, planes)
    low, high = list(spec.low), list(spec.high)
    depths = [index for index, kind in enumerate(kinds) if kind == "depth"]
    readings = np.concatenate([planes[index] for index in depths]) if depths else np.empty(0)
    readings = readings[(readings > 0) & (readings < spec.no_reading)]
    for index in depths if readings.size else ():
        nearest, high[index] = float(readings.min()), float(readings.max())
        low[index] = float(np.float32(max(0.0, nearest - _MARGIN * (high[index] - nearest or nearest))))
    return replace(spec, kinds=kinds, low=tuple(low), high=tuple(high))


def _kinds(spec: FrameSpec, planes: list[NDArray[Any]]) -> tuple[Kind, ...]:
    channels = len(planes)
    period = channels // spec.shape[0] if "T" in spec.layout else _period(planes)
    kinds = list(usual_kinds(period, spec.dtype))
    last = planes[period - 1]
    if kinds[-1] == "depth" and last.size:
        shades = np.unique(last) * (255 if last.max() <= 1 else 1)
        if shades[0] < 0:
            kinds[-1] = "other"
        elif period == 1 and shades[-1] <= 255.01 and np.allclose(shades, shades.round(), atol=0.01):
            # An 8-bit picture that was made float. Its black is a colour, not a missing reading.
            kinds[-1] = "colour" if len(shades) > _SHADES else "other"
    return tuple(kinds) * (channels // period)


def _period(planes: list[NDArray[Any]]) -> int:
    """The channels of one frame in a stack: each has the same mean and spread as its like in the next frame."""
    channels = len(planes)
    if channels > 3 and all(plane.size for plane in planes):
        moments = np.array([(plane.mean(), plane.std()) for plane in planes])
        for period in range(1, 5):
            alike = np.abs(moments[period:] - moments[:-period]) <= 0.1 * moments[period:, 1:]
            if channels % period == 0 and period < channels and alike.all():
                return period
    return channels
