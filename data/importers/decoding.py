"""Decodes frames to (H, W, C), and holds them to the size and kind of the first, as one dataset needs.

A worker process does so for each shard that the import sends it.
"""

import io
import struct
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..dataset.shard import MAX_SIDE, check_frame_size, oversized
from ..dataset.shard_writer import ShardWriter
from ..errors import LatentpilotError
from ..spec import FrameSpec, Kind, Layout, infer_spec
from ..system.resources import keep_freed_memory
from .recording import Notes, Picture, Pictures, Skipped

Frames = dict[str, NDArray[Any]]

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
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


def image_kind(path: str, note: Notes) -> Literal["colour", "grey", "depth"] | None:
    """Reads the header alone, and notes what decoding will leave out."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.has_transparency_data:
                note("The images' alpha channel is left out.")
            if image.mode.startswith("RGB") and ";16" in str(image.tile):
                note("The images' 16-bit colour is stored as 8-bit.")
            if getattr(image, "is_animated", False):
                note("Image files hold several pages or frames, and only the first of each is read.")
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


@lru_cache(64)
def _spec(shape: tuple[int, ...], dtype: np.dtype[Any], layout: Layout) -> FrameSpec:
    return cast(FrameSpec, infer_spec(shape, dtype, layout))


class Uniform:
    """The first moment that it loads settles `cameras`, and `source_bytes`, which is before any resizing."""

    def __init__(self, size: tuple[int, int] | None) -> None:
        self.cameras: dict[str, FrameSpec] = {}
        self.source_bytes = 0
        self._size = size
        self._firsts: dict[str, tuple[str, tuple[Any, ...]]] = {}

    def load(self, pictures: Pictures | Skipped) -> Frames | Skipped:
        """One moment's frames, each (H, W, C) as the dataset has them. One damaged camera loses the moment."""
        if isinstance(pictures, Skipped):
            return pictures
        if self.cameras and pictures.keys() != self.cameras.keys():
            raise LatentpilotError(
                f"{next(iter(pictures.values())).name} belongs to the cameras {', '.join(pictures)}, "
                f"but earlier frames to {', '.join(self.cameras)}. Import them separately."
            )
        frames: Frames = {}
        for key, picture in pictures.items():
            try:
                if (frame := picture.decode()) is None:
                    return Skipped(picture.name)
            except TooLarge as error:
                raise oversized(f"{picture.name} is {error}") from error
            frames[key] = frame
        if not self.cameras:
            for key, frame in frames.items():
                self._settle(key, pictures[key], frame)
        return {key: self._fit(key, pictures[key], frame) for key, frame in frames.items()}

    def _settle(self, key: str, picture: Picture, frame: NDArray[Any]) -> None:
        spec, sides = _spec(frame.shape, frame.dtype, picture.layout), dict(zip("HW", self._size or (), strict=False))
        self.cameras[key] = spec = replace(spec, shape=tuple(map(sides.get, spec.layout, spec.shape)))
        check_frame_size(picture.name, spec.hwc, spec.dtype)
        self._firsts[key] = picture.name, (spec.hwc, frame.dtype)
        self.source_bytes += frame.nbytes

    def _fit(self, key: str, picture: Picture, frame: NDArray[Any]) -> NDArray[Any]:
        first, form = self._firsts[key]
        if picture.layout == "HWC" and (frame.shape, frame.dtype) == form:
            return frame
        found, spec = _spec(frame.shape, frame.dtype, picture.layout), self.cameras[key]
        same_kind = found.dtype == spec.dtype and found.hwc[2] == spec.hwc[2]
        if same_kind and (self._size or found.hwc == spec.hwc):
            return resize(found.channels_last(frame[None])[0], spec.hwc[:2], spec.kinds)
        resizing = f"Give them one size with latentpilot import --size HxW, such as --size {spec.hwc[0]}x{spec.hwc[1]}."
        raise LatentpilotError(
            f"{picture.name} is {found}, but {first} is {spec}. "
            + (resizing if same_kind else "Import each kind of frame separately.")
        )


class Draft(NamedTuple):
    """A shard that has only its frames: the cameras' measured ranges, and the entries that gave none, by position."""

    path: Path
    cameras: dict[str, FrameSpec]
    lost: dict[int, Skipped]


def write_draft(path: Path, cameras: Mapping[str, FrameSpec], moments: Iterable[Frames | Skipped], most: int) -> Draft:
    lost: dict[int, Skipped] = {}
    with ShardWriter(path, cameras, most) as writer:
        for position, frames in enumerate(moments):
            if isinstance(frames, Skipped):
                lost[position] = frames
            else:
                writer.add(frames)
        return Draft(path, writer.finish(writer.rows), lost)


def serve(pipe: Connection, uniform: Uniform) -> None:
    """Answer each shard's path and pictures with its draft, or with the error."""
    keep_freed_memory()
    warnings.simplefilter("ignore")
    with suppress(EOFError, ConnectionError):
        while True:
            path, moments = pipe.recv()
            try:
                pipe.send(write_draft(path, uniform.cameras, map(uniform.load, moments), len(moments) + 1))
            except (LatentpilotError, OSError) as error:
                pipe.send(error)
