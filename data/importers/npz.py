"""NumPy's npz files, each holding arrays with one row a step. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import LatentpilotError
from .arrays import check_column, frame_layout, lone, moments, role_of, sort_arrays
from .recording import Entry, Listing, Recording, Skipped

ENDINGS = (".npz",)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError, tokenize.TokenError)


class _Array:
    """A member of the zip file, whose rows are unpacked as they are asked for."""

    def __init__(self, file: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self._data, form = file.open(member), np.lib.format
        read = form.read_array_header_1_0 if form.read_magic(self._data) == (1, 0) else form.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read(self._data)[:3]
        self._start = self._data.tell()
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > member.file_size:
            # A frame past the limit has the clearer message.
            frame_layout(member.filename, self.shape, self.dtype)
            raise ValueError(f"{member.filename} is shorter than its header says")
        # In Fortran order the frames are interleaved, so none is whole before the end.
        self.chunks = self.shape if self._fortran else None
        if self._fortran:
            check_column(f"{member.filename}, in Fortran order,", self.shape, self.dtype)

    def __getitem__(self, rows: slice | tuple[()]) -> NDArray[Any]:
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        if self.dtype.hasobject:
            return np.full(stop - start, None)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._data.seek(self._start + start * row_bytes)
        flat = np.frombuffer(self._data.read((stop - start) * row_bytes), self.dtype)
        return flat.reshape((stop - start, *self.shape[1:]), order="F" if self._fortran else "C")


def read_npz(listing: Listing) -> Recording:
    paths = listing.ending_in(ENDINGS)
    lengths = [_length(path, listing.name(path)) for path in paths]
    longest = max(lengths)
    return Recording(sum(lengths), (entry for path in paths for entry in _entries(listing, path, longest)), paths)


def _arrays(file: zipfile.ZipFile) -> dict[str, _Array]:
    return {each.filename[:-4]: _Array(file, each) for each in file.infolist() if each.filename.endswith(".npy")}


def _length(path: Path, name: str) -> int:
    try:
        with zipfile.ZipFile(path) as file:
            arrays = _arrays(file)
    except _DAMAGE:
        return 0
    length = max(
        (a.shape[0] for key, a in arrays.items() if frame_layout(f"{name} {key}", a.shape, a.dtype)), default=0
    )
    for key, array in arrays.items():
        if array.dtype.hasobject and (not length or role_of(key)):
            raise LatentpilotError(
                f'"{key}" in {name} is pickled Python objects, and loading those could run code. '
                "Save it as a plain array of numbers, one file an episode."
            )
    return length


def _entries(listing: Listing, path: Path, longest: int) -> Iterator[Entry]:
    name, started = listing.name(path), False
    try:
        with zipfile.ZipFile(path) as file:
            cameras, others = sort_arrays(name, _arrays(file), listing.note)
            for entry in moments(name, lone(cameras), others, listing.note, longest=longest):
                started = True
                yield entry
    except _DAMAGE as error:
        # The checksum covers a whole array, so the frames already taken from it are in doubt too.
        if started:
            raise LatentpilotError(f"{name} is damaged ({error}). Copy it again, or move it away.") from error
        yield Skipped(name)
