"""Episodes that are stored as named arrays with one row a step, as most formats have them."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..dataset.shard import check_frame_size
from ..errors import LatentpilotError
from ..schema import IMAGE
from ..spec import MIN_SIDE, Layout, infer_spec
from .columns import SENSOR, Columns, interpret, role_of
from .decoding import TooLarge, decode_image
from .recording import Decode, Entry, Moment, Notes, Picture, Skipped, lost

MAX_COLUMN_BYTES = 512 << 20
_BLOCK_BYTES = 4 << 20
# The axes and types of arrays whose rows may be image files: of any length, or padded to one.
_ENCODED = ((1, "O"), (1, "S"), (2, "B"))
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
# No JPEG or PNG file is shorter.
_SMALLEST_FILE = 67

# NumPy's, h5py's or the like: it has `shape`, `dtype`, perhaps `chunks`, and gives rows or an OSError.
Array = Any


class Camera(NamedTuple):
    length: int
    pictures: Iterator[Picture]


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf"


def from_arrow(values: Any) -> NDArray[Any]:
    """An Arrow column as (rows, ...). Nulls become NaN, and what is not numbers in equal lists stays objects."""
    values = getattr(values, "storage", values)
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        lengths = np.asarray(values.value_lengths())
        if not len(lengths) or (lengths != lengths[0]).any():
            return np.full(shape[0], None)
        shape.append(int(lengths[0]))
        values = values.flatten()
    # A copy, so that a row which is kept does not keep its whole batch of images alive.
    return values.to_numpy(zero_copy_only=False).reshape(shape).copy()


def frame_layout(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout | None:
    """The layout of an array's rows, if they are frames."""
    try:
        spec = infer_spec(shape[1:], dtype) if is_numeric(dtype) and len(shape) > 2 else None
    except LatentpilotError as error:
        raise LatentpilotError(
            f"{name} has frames of shape {shape[1:]}, whose channels could be first or last. "
            "Save each camera as an array of its own."
        ) from error
    if spec is None:
        return None
    check_frame_size(name, spec.hwc, dtype)
    return spec.layout


def check_column(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Frames are streamed, but other arrays are read whole."""
    if math.prod(shape) * dtype.itemsize > MAX_COLUMN_BYTES:
        raise LatentpilotError(
            f"{name} is {dtype} {shape}, over the limit of {MAX_COLUMN_BYTES >> 20} MiB for what is read at once. "
            "Split it, or leave that array out."
        )


def held(frame: NDArray[Any]) -> Decode:
    return partial(np.asarray, frame, np.uint8 if frame.dtype == bool else frame.dtype.newbyteorder("="))


def _rows(array: Array) -> Iterator[Any]:
    """None for each row that is damaged. A whole chunk is read at once, as it is unpacked whole."""
    length, row_bytes = array.shape[0], max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    chunks = getattr(array, "chunks", None)
    block = max(1, min(chunks[0], MAX_COLUMN_BYTES // row_bytes) if chunks else _BLOCK_BYTES // row_bytes)
    for start in range(0, length, block):
        try:
            yield from array[start : start + block]
        except OSError:
            yield from [None] * min(block, length - start)


def _file(row: Any) -> bytes:
    """The row's bytes, if they are an image file."""
    if isinstance(row, np.ndarray) and row.dtype == np.uint8:
        row = row.tobytes()
    return bytes(row) if isinstance(row, bytes) and len(row) >= _SMALLEST_FILE and row.startswith(_SIGNATURES) else b""


def _encoded_sample(array: Array) -> tuple[int, ...] | None:
    """The shape of the images, if the rows are image files."""
    for file in filter(None, map(_file, _rows(array))):
        try:
            if (frame := decode_image(file)) is not None:
                return frame.shape
        except TooLarge:
            # The import refuses it by name when it gets there.
            return MIN_SIDE, MIN_SIDE
    return None


def _camera(name: str, array: Array, layout: Layout | None) -> Camera:
    """Without a layout, the rows are image files."""
    decodes = (
        lost if row is None else held(row) if layout else partial(decode_image, _file(row)) for row in _rows(array)
    )
    pictures = (Picture(f"{name}[{step}]", decode, layout or "HWC") for step, decode in enumerate(decodes))
    return Camera(array.shape[0], pictures)


def sort_arrays(name: str, arrays: Mapping[str, Array], note: Notes) -> tuple[dict[str, Camera], dict[str, Array]]:
    """The cameras, and the other arrays of numbers. Neither is read yet."""
    cameras, others = {}, {}
    for key, array in arrays.items():
        label, dtype = key.removeprefix(SENSOR), array.dtype
        shape = _encoded_sample(array) if (len(array.shape), dtype.char) in _ENCODED else None
        if key.startswith("next_") and not role_of(key):
            note(f'"{key}" is left out, as it repeats the row that follows.')
        elif not role_of(key) and (layout := frame_layout(f"{name} {label}", array.shape, dtype)):
            cameras[label] = _camera(f"{name} {label}", array, layout)
        elif shape and min(shape[:2]) >= MIN_SIDE:
            cameras[label] = _camera(f"{name} {label}", array, None)
        elif shape:
            note(
                f'"{label}" is too small for a camera, but was saved as images. Its numbers are as close as they kept.'
            )
            frames = (decode_image(_file(row)) for row in _rows(array))
            others[key] = np.array([np.squeeze(np.full(shape, np.nan) if each is None else each) for each in frames])
        elif array.shape and is_numeric(dtype):
            others[key] = array
        else:
            note(f'"{label}" is left out, as it is not numbers with a row for each frame.')
    return cameras, others


def lone(cameras: dict[str, Any]) -> dict[str, Any]:
    """A format that does not name its cameras has one called "image"."""
    return {IMAGE: next(iter(cameras.values()))} if len(cameras) == 1 else cameras


def no_frames(name: str, advice: str = "Save them as an array (steps, height, width, channels).") -> Skipped:
    return Skipped(name, f"It holds no images. {advice}")


def moments(
    name: str,
    cameras: Mapping[str, Camera],
    arrays: Mapping[str, Array],
    note: Notes,
    episodes: ArrayLike | None = None,
    longest: int = 0,
) -> Iterator[Entry]:
    """Pair frames with rows: there is one for each frame, or for each but the last.

    `episodes` is each frame's, or one number for all, where the format has them. See `interpret` for the rest.
    """
    if not (length := max((camera.length for camera in cameras.values()), default=0)):
        yield no_frames(name)
        return
    read: Columns = {}
    for key, rows in [*((k, c.length) for k, c in cameras.items()), *((k, a.shape[0]) for k, a in arrays.items())]:
        if rows in (length, length - 1):
            if key in arrays:
                check_column(f"{name} {key}", arrays[key].shape, arrays[key].dtype)
                read[key] = arrays[key][()]
        elif key in cameras or role_of(key) or (rows and key.startswith(SENSOR)):
            raise LatentpilotError(
                f'{name} has {length:,} frames, but {rows:,} rows of "{key}", so they cannot be paired. Correct it.'
            )
        else:
            note(f'"{key.removeprefix(SENSOR)}" is left out, as it is not numbers with a row for each frame.')
    declared = None if episodes is None else np.broadcast_to(episodes, length)
    columns, numbers = interpret(read, length, note, declared, longest)
    for step, episode in enumerate(numbers.tolist()):
        pictures = {k: next(c.pictures, None) or Picture(f"{name} {k}[{step}]", lost) for k, c in cameras.items()}
        values: dict[str, ArrayLike] = {key: column[step] for key, column in columns.items() if step < len(column)}
        yield Moment((name, episode), pictures, values)
