"""Whether live frames are like those that an encoder learned from, and if not, how they differ."""

import copy
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.errors import Fault, LatentpilotError
from ..data.spec import FrameSpec
from .device import pick_device
from .encoder import Encoder
from .preprocess import as_tensor
from .store import Encoders, encoders_for
from .training.calibrate import decibels, spread_over

_FRAMES = 32
# Mixed-up units differ by 255 or 1000; a scene that is merely nearer or darker differs by far less.
_OTHER_UNITS = 100
# Drawing every object in the wrong place costs 3 dB against the mean image, so this takes another background.
_OTHER_SCENE_DB = 5.0
# Errors smaller than this cannot be seen, whatever the encoder reached on its own frames.
_FAITHFUL_DB = 35.0
# Undoing a mix-up must shrink the error that all frames share by this much, and help nearly every frame.
_MENDED_DB = 3.0
_MENDED_SHARE = 0.85
# Features that differ by less than this share of their size differ only by rounding.
_SAME = 1e-5
_FLIPS = {(): "", (1,): "upside down", (2,): "left to right", (1, 2): "both ways (turned by 180°)"}
_SLICES = {(1,): "frame[::-1]", (2,): "frame[:, ::-1]", (1, 2): "frame[::-1, ::-1]"}


class _Fit(NamedTuple):
    """Each frame's squared error, and the PSNR of the error that they have in common."""

    errors: Tensor
    shared: float

    @property
    def psnr(self) -> float:
        # The median, as an episode's opening may look like little else in a dataset.
        return decibels(float(self.errors.median()))

    def mends(self, other: "_Fit") -> bool:
        helped = float((self.errors < other.errors).float().mean())
        return helped >= _MENDED_SHARE and self.shared >= other.shared + _MENDED_DB


def misfits(
    given: Encoders, cameras: Mapping[str, FrameSpec], frames: Mapping[str, NDArray[Any]], source: str, device: str
) -> Iterator[Fault]:
    """Hold each camera of `source`, and its raw `frames` (n, H, W, C) if there are any, against its encoder."""
    chosen = pick_device(device)
    for key, spec in cameras.items():
        try:
            encoder = encoders_for({key: spec}, given, source)[key]
        except LatentpilotError as error:
            fix = "Give frames of the encoder's size, dtype and range, or train an encoder for this camera."
            yield Fault("format", str(error).splitlines()[0], fix, fatal=True)
            continue
        if key in frames:
            sample = frames[key][spread_over(np.arange(len(frames[key])), _FRAMES)]
            check = _unusable if encoder.outside else _misfits
            yield from check(copy.deepcopy(encoder).to(chosen), sample, f'"{key}" in {source}')


def _unusable(encoder: Encoder, frames: NDArray[Any], name: str) -> list[Fault]:
    """Nothing is known of the frames that an outside encoder learned from, so only its features can be judged."""
    features = encoder.encode(frames)
    fix = "Check that it gets frames in the units that it was trained on, or use another encoder."
    if not np.isfinite(features).all():
        return [Fault("features", f"{encoder.name} gives NaN or infinite features for {name}.", fix, fatal=True)]
    if np.ptp(features, axis=0).max() <= _SAME * np.abs(features).max() and (frames != frames[0]).any():
        return [Fault("features", f"{encoder.name} gives the same features for every frame of {name}.", fix)]
    return []


def _misfits(encoder: Encoder, frames: NDArray[Any], name: str) -> list[Fault]:
    spec, statistics = encoder.spec, encoder.info.statistics
    values = frames[np.isfinite(frames)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    wrong_range = Fault(
        "range",
        f"{name} has values in the range {low:g}..{high:g}, but {encoder.name} learned from "
        f"{min(spec.low):g}..{max(spec.high):g}.",
        "Scale the frames as they were when the dataset was recorded, or train an encoder on these.",
    )
    spans = sorted([high - low, max(spec.high) - min(spec.low)])
    if spans[1] > _OTHER_UNITS * spans[0] > 0:
        return [wrong_range]

    raw = as_tensor(frames)
    least = min(statistics.mean_image_psnr, statistics.val_psnr, _FAITHFUL_DB) - _OTHER_SCENE_DB
    images = encoder.prepare(raw)
    plain = _fit(encoder, images)
    swaps = [(), (3,)] if spec.kinds == ("colour",) * 3 else [()]
    changes = [(flip, swap) for swap, flip in product(swaps, _FLIPS) if flip or swap]
    fits = {(flip, swap): _fit(encoder, encoder.prepare(raw.flip(flip + swap))) for flip, swap in changes}
    # Simplest first: a further change is named only if it helps in its own right.
    best, flip, swap = plain, (), ()
    for change, fit in sorted(fits.items(), key=lambda item: (sum(map(len, item[0])), -item[1].shared)):
        if fit.psnr >= least and fit.mends(best):
            best, (flip, swap) = fit, change
    faults, compared = [], f"compared with what {encoder.name} learned from."
    if swap:
        fix = "Use RGB on both sides. OpenCV gives BGR, which frame[..., ::-1] turns."
        faults.append(Fault("bgr", f"{name} has red and blue swapped (BGR against RGB), {compared}", fix))
    if flip:
        fix = f"Return {_SLICES[flip]}, or train an encoder on these frames."
        faults.append(Fault("flipped", f"{name} is flipped {_FLIPS[flip]}, {compared}", fix))
    if faults or plain.psnr >= least:
        return faults
    stretched = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-6)
    if spec.dtype != "uint8" and _fit(encoder, stretched).psnr >= least:
        return [wrong_range]
    problem = (
        f"{name} shows another scene than {encoder.name} learned from: it rebuilds these frames at "
        f"{plain.psnr:.1f} dB, and its own at {statistics.val_psnr:.1f} dB."
    )
    fix = "Restore the camera's view and lighting, or collect frames here and run latentpilot train-ae on them."
    return [Fault("scene", problem, fix)]


@torch.no_grad()
def _fit(encoder: Encoder, images: Tensor) -> _Fit:
    residuals = encoder.rebuild(encoder.embed(images)) - images
    return _Fit(residuals.square().mean((1, 2, 3)), decibels(float(residuals.mean(0).square().mean())))
