"""Image files as arrays (H, W, C)."""

import io
import struct
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..shard import MAX_SIDE, oversized
from ..spec import Kind

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow goes by a file's contents, and some of its other readers run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)
_GREY = ("1", "L", "LA")
_DEEP = ("I", "F")


class TooLarge(Exception):
    """Raised by a decoder, which does not know what messages call its file."""

    def naming(self, name: str) -> Exception:
        return oversized(f"{name} is {self}")


def image_kind(path: Path) -> Literal["colour", "grey", "depth"] | None:
    """Reads the header alone."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return "grey" if image.mode in _GREY else "depth" if image.mode.startswith(_DEEP) else "colour"
    except (*_DAMAGE, Image.DecompressionBombError):
        return None


def decode_image(source: str | bytes, grey_as_rgb: bool = False) -> NDArray[Any] | None:
    """A file's path or contents as upright RGB, grey or depth, without alpha. None if it is missing or damaged."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as image:
            if max(image.size) > MAX_SIDE:
                raise TooLarge(f"{image.height}x{image.width}")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode == "RGB":
                return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)
            # Pillow warns when it drops a palette's transparency itself.
            image.info.pop("transparency", None)
            mode = "L" if image.mode in _GREY and not grey_as_rgb else "RGB"
            frame = np.asarray(image if image.mode.startswith((mode, *_DEEP)) else image.convert(mode))
    except Image.DecompressionBombError as error:
        raise TooLarge("a huge image") from error
    except _DAMAGE:
        return None
    return np.atleast_3d(frame)[..., :3].astype(frame.dtype.newbyteorder("="), copy=False)


def resize(frame: NDArray[Any], size: tuple[int, int], kinds: tuple[Kind, ...]) -> NDArray[Any]:
    """All but colour takes the nearest pixel, because a blend with 0, "no reading", would invent a distance."""
    if frame.shape[:2] == size:
        return frame
    if frame.dtype == np.uint8 and kinds == ("colour",) * 3:
        return _blend(frame, size)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, frame.shape, strict=False))
    resized = frame[rows[:, None], columns]
    for channel, kind in enumerate(kinds):
        if kind == "colour":
            plane = _blend(frame[..., channel].astype(np.float32), size)
            resized[..., channel] = plane if frame.dtype.kind == "f" else plane.round()
    return resized


def _blend(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    return np.asarray(Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BILINEAR))
