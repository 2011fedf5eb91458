"""NumPy's npz files, each an episode of arrays with one row a step. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import LatentpilotError
from ..schema import IMAGE
from ..system.progress import say
from .arrays import Camera, Decode, check_column, frame_layout, held, is_numeric, moments, no_frames
from .listing import Listing
from .recording import Entry, Recording, Skipped

ENDINGS = (".npz",)
_ROLES = {
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminal": ("terminal", "terminals", "terminated", "terminations", "is_terminal", "done", "dones"),
}
_CUTS = ("truncated", "truncations", "timeout", "timeouts", "is_last", "done", "dones")
_STARTS = ("episode_start", "episode_starts", "is_first")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError, tokenize.TokenError)
_BLOCK_BYTES = 32 << 20


class _Array(NamedTuple):
    """`data` is open at the first row."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    data: IO[bytes]

    def read(self, rows: int) -> NDArray[Any]:
        shape = (rows, *self.shape[1:])
        flat = np.frombuffer(self.data.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
        return flat.reshape(shape, order="F" if self.fortran else "C")


def read_npz(listing: Listing) -> Recording | None:
    if not (files := {listing.name(path): path for path in listing.ending_in(ENDINGS)}):
        return None
    lengths = {name: _length(path, name) for name, path in files.items()}
    if not any(lengths.values()) and 0 in lengths.values():
        name = next(name for name, length in lengths.items() if length == 0)
        raise no_frames(name, "Save the frames as one array (steps, height, width, channels), such as obs.")
    told: set[str] = set()
    entries = (entry for name, path in files.items() for entry in _entries(path, name, told))
    return Recording(sum(length or 0 for length in lengths.values()), entries)


def _arrays(file: zipfile.ZipFile) -> dict[str, _Array]:
    arrays = {}
    for member in file.infolist():
        # Each next observation but the last is the following row's own.
        if member.filename.endswith(".npy") and not member.filename.startswith("next_"):
            data, form = file.open(member), np.lib.format
            read_header = form.read_array_header_1_0 if form.read_magic(data) == (1, 0) else form.read_array_header_2_0
            shape, fortran, dtype = read_header(data)[:3]
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                # A frame past the limit has the clearer message.
                frame_layout(member.filename, shape, dtype)
                raise ValueError(f"{member.filename} is shorter than its header says")
            arrays[member.filename.removesuffix(".npy")] = _Array(shape, fortran, dtype, data)
    return arrays


def _length(path: Path, name: str) -> int | None:
    """None if the file is damaged."""
    try:
        with zipfile.ZipFile(path) as file:
            arrays = _arrays(file)
    except _DAMAGE:
        return None
    length = max(
        (a.shape[0] for key, a in arrays.items() if frame_layout(f"{name} {key}", a.shape, a.dtype)), default=0
    )
    for key, array in arrays.items():
        if array.dtype.hasobject and (not length or any(key in names for names in _ROLES.values())):
            raise LatentpilotError(
                f'"{key}" in {name} is pickled Python objects, and loading those could run code. '
                "Save it as a plain array of numbers, one file an episode."
            )
    return length


def _entries(path: Path, name: str, told: set[str]) -> Iterator[Entry]:
    started = False
    try:
        with zipfile.ZipFile(path) as file:
            for moment in _moments(_arrays(file), name, told):
                started = True
                yield moment
    except _DAMAGE as error:
        # The checksum covers a whole array, so the frames already taken from it are in doubt too.
        if started:
            raise LatentpilotError(f"{name} is damaged ({error}). Copy it again, or move it away.") from error
    if not started:
        yield Skipped(name)


def _moments(arrays: dict[str, _Array], name: str, told: set[str]) -> Iterator[Entry]:
    cameras = {
        key: Camera(array.shape[0], layout, _frames(f"{name} {key}", array))
        for key, array in arrays.items()
        if (layout := frame_layout(f"{name} {key}", array.shape, array.dtype))
    }
    if not (length := max((camera.length for camera in cameras.values()), default=0)):
        return
    roles = {role: next((key for key in names if key in arrays), None) for role, names in _ROLES.items()}
    names = {key: role for role, key in roles.items() if key}
    read: dict[str, NDArray[Any]] = {}
    for key, array in arrays.items():
        if key in cameras:
            continue
        if is_numeric(array.dtype) and array.shape and (key in names or array.shape[0] in (length, length - 1)):
            check_column(f"{name} {key}", array.shape, array.dtype)
            read[key] = array.read(array.shape[0])
        elif key not in told:
            told.add(key)
            say(f'"{key}" in {name} is left out, as it is not numbers with a row for each frame.')
    columns = {names.get(k, f"sensors/{k}"): v for k, v in read.items() if k in names or k not in (*_CUTS, *_STARTS)}
    if len(cameras) == 1:
        cameras = {IMAGE: next(iter(cameras.values()))}
    yield from moments(name, cameras, columns, _episodes(read, length))


def _episodes(read: dict[str, NDArray[Any]], length: int) -> NDArray[Any]:
    """One file may hold many episodes, end to end."""
    ends, starts = np.zeros(length, bool), np.zeros(length, bool)
    for key, flags in read.items():
        if flags.size == len(flags) == length:
            if key in (*_ROLES["terminal"], *_CUTS):
                ends |= flags.reshape(-1) != 0
            elif key in _STARTS:
                starts |= flags.reshape(-1) != 0
    # A flag that stays up, as success does, ends one episode.
    starts[1:] |= ends[:-1] & ~ends[1:]
    return np.cumsum(starts)


def _frames(name: str, array: _Array) -> Iterator[Decode]:
    block = max(1, _BLOCK_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))
    if array.fortran:
        # Its frames are interleaved, so none is whole before the end.
        check_column(f"{name}, in Fortran order,", array.shape, array.dtype)
        block = array.shape[0]
    for start in range(0, array.shape[0], block):
        yield from map(held, array.read(min(block, array.shape[0] - start)))
