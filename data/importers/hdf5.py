"""Episodes that are groups of an HDF5 file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from ..errors import LatentpilotError
from .arrays import Camera, Decode, check_column, frame_layout, held, is_numeric
from .listing import MAX_DEPTH, natural
from .pixels import decode_image
from .recording import Entry, Skipped, lost

DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError)
_JPEG = b"\xff\xd8\xff"
# HDF5 unpacks a chunk again for each row that is read from it, unless the chunks of one frame fit in its cache.
_CACHE: dict[str, Any] = {"rdcc_nbytes": 64 << 20, "rdcc_nslots": 10007}

ReadEpisode = Callable[[h5py.Group, str], Iterator[Entry]]


@contextmanager
def opened(path: Path, name: str) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False, **_CACHE) as file:
            yield file
    except DAMAGE as error:
        raise LatentpilotError(f"{name} is damaged, or is not HDF5 ({error}). Copy it again.") from error


def episodes(path: Path, name: str, parent: str, prefix: str, read: ReadEpisode) -> Iterator[Entry]:
    """Read the groups in `parent` whose names have this prefix, by number. One that is damaged is skipped."""
    with opened(path, name) as file:
        groups: Any = file[parent]
        for key in sorted((key for key in groups if key.startswith(prefix)), key=natural):
            try:
                yield from read(groups[key], f"{name} {key}")
            except DAMAGE:
                yield Skipped(f"{name} {key}")


def leaves(item: Any, bare: str, prefix: str = "") -> dict[str, h5py.Dataset]:
    """The arrays in a group, by flat key. An array that stands alone is named `bare`."""
    if isinstance(item, h5py.Dataset):
        return {prefix or bare: item} if item.shape else {}
    if prefix.count("/") >= MAX_DEPTH:
        raise LatentpilotError(f"its groups nest more than {MAX_DEPTH} deep at {item.name}. Flatten them.")
    found = {}
    for key in sorted(item, key=natural):
        # Minari stores a tuple as _index_0, _index_1 and so on.
        found |= leaves(item[key], bare, f"{prefix}/{key.removeprefix('_index_')}".lstrip("/"))
    return found


def column(array: Any, name: str) -> NDArray[Any]:
    if not isinstance(array, h5py.Dataset) or not array.shape or not is_numeric(array.dtype):
        raise ValueError(f"{name} is not an array of numbers")
    check_column(f"{name} {array.name}", array.shape, array.dtype)
    return array[()]


def observations(item: Any, bare: str, name: str) -> tuple[dict[str, Camera], dict[str, NDArray[Any]]]:
    """Sort a group's arrays into cameras and sensors' columns. Text is left out."""
    cameras, sensors = {}, {}
    for key, array in leaves(item, bare).items():
        if _holds_jpegs(array):
            cameras[key] = Camera(len(array), "HWC", _rows(array, lambda row: partial(decode_image, row.tobytes())))
        elif layout := frame_layout(f"{name} {key}", array.shape, array.dtype):
            cameras[key] = Camera(len(array), layout, _rows(array, held))
        elif is_numeric(array.dtype):
            sensors[f"sensors/{key}"] = column(array, name)
    return cameras, sensors


def _holds_jpegs(array: h5py.Dataset) -> bool:
    """As rows of any length, or as a plain table if all happen to be equally long."""
    if array.ndim == 1:
        return h5py.check_vlen_dtype(array.dtype) == "uint8"
    return array.ndim == 2 and array.dtype == "uint8" and len(array) > 0 and array[0, :3].tobytes() == _JPEG


def _rows(array: h5py.Dataset, decoder: Callable[[NDArray[Any]], Decode]) -> Iterator[Decode]:
    for index in range(len(array)):
        try:
            decode = decoder(array[index])
        except OSError:
            decode = lost
        yield decode
