"""Image files as arrays (H, W, C)."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow goes by a file's contents, and some of its other readers run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
_GREY = ("1", "L", "LA")
_DEEP = ("I", "F")


def has_colour(path: Path) -> bool:
    """Reads the header alone."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return image.mode not in _GREY and not image.mode.startswith(_DEEP)
    except _DAMAGE:
        return False


def decode_image(path: Path, grey_as_rgb: bool = False) -> NDArray[Any] | None:
    """Upright RGB, grey or depth, without alpha. None if the file is missing or damaged."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
            # Pillow warns when it drops a palette's transparency itself.
            image.info.pop("transparency", None)
            mode = "L" if image.mode in _GREY and not grey_as_rgb else "RGB"
            frame = np.asarray(image if image.mode.startswith((mode, *_DEEP)) else image.convert(mode))
    except _DAMAGE:
        return None
    return np.atleast_3d(frame)[..., :3].astype(frame.dtype.newbyteorder("="), copy=False)


def resize(frame: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Depth takes the nearest pixel, because a blend with 0, "no reading", would invent a distance."""
    if frame.shape[:2] == size:
        return frame
    resample = Image.Resampling.BILINEAR if frame.dtype == np.uint8 else Image.Resampling.NEAREST
    image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
    return np.atleast_3d(np.asarray(image.resize((size[1], size[0]), resample)))
