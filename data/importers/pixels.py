"""Image files as arrays (H, W, C)."""

import io
import struct
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..dataset.shard import MAX_SIDE, oversized
from ..spec import Kind

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow goes by a file's contents, and some of its other readers run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)
_GREY = ("1", "L", "LA")
_DEEP = ("I", "F")
# A JPEG's header ends with this marker and, for three channels, twelve more bytes.
_SCAN, _SCAN_BYTES = b"\xff\xda", 14
_PLAIN_HEADER_BYTES = 1024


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


@lru_cache(8)
def _plain_jpeg_size(header: bytes) -> tuple[int, int] | None:
    """The size of the JPEGs that begin so, if they are upright RGB.

    A camera writes the same header in every frame, and parsing it is a third of Pillow's time for a small one.
    """
    try:
        with Image.open(io.BytesIO(header), formats=["JPEG"]) as image:
            return image.size if image.mode == "RGB" and not image.getexif() and max(image.size) <= MAX_SIDE else None
    except _DAMAGE:
        return None


def _rgb(image: Image.Image) -> NDArray[Any]:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)


def decode_image(source: str | bytes, grey_as_rgb: bool = False) -> NDArray[Any] | None:
    """A file's path or contents as upright RGB, grey or depth, without alpha. None if it is missing or damaged."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            return _decode(file, grey_as_rgb)
    except Image.DecompressionBombError as error:
        raise TooLarge("a huge image") from error
    except _DAMAGE:
        return None


def _decode(file: IO[bytes], grey_as_rgb: bool) -> NDArray[Any]:
    start = file.read(_PLAIN_HEADER_BYTES)
    if (scan := start.find(_SCAN)) > 0 and (size := _plain_jpeg_size(start[: scan + _SCAN_BYTES])):
        return _rgb(Image.frombytes("RGB", size, start + file.read(), "jpeg", "RGB", ""))
    with Image.open(file, formats=_FORMATS) as image:
        if max(image.size) > MAX_SIDE:
            raise TooLarge(f"{image.height}x{image.width}")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "RGB":
            return _rgb(image)
        # Pillow warns when it drops a palette's transparency itself.
        image.info.pop("transparency", None)
        mode = "L" if image.mode in _GREY and not grey_as_rgb else "RGB"
        frame = np.asarray(image if image.mode.startswith((mode, *_DEEP)) else image.convert(mode))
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
