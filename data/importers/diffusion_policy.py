"""Diffusion Policy's replay buffers: a zarr group with data/KEY for all steps, and meta/episode_ends."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import LatentpilotError, import_extra
from .arrays import check_column, moments, sort_arrays
from .recording import Entry, Listing, Recording, parsing

_ENDS = "meta/episode_ends"
# Others, such as pickle, may run code.
_CODECS = re.compile(
    r"(numcodecs\.)?(blosc|zstd|zlib|gzip|bz2|lz4|lzma|delta|shuffle|crc32c?|bytes|transpose|sharding_indexed)"
    r"|vlen-utf8|imagecodecs_(jpeg|jpeg2k|jpegxl|png|webp)"
)


class _Array:
    """A zarr array that tells of damage, and of absent frames, which zarr would fill with black."""

    def __init__(self, listing: Listing, path: Path) -> None:
        self._name = listing.name(path)
        parts = [header.get(key) for header in _headers(listing, path) for key in ("compressor", "filters", "codecs")]
        for codec in _codecs(parts):
            if not _CODECS.fullmatch(codec):
                raise LatentpilotError(
                    f'{self._name} needs the codec "{codec}", which is not run, as some codecs run code. '
                    "Save it as numbers with Blosc or Zstd, or move it away."
                )
            if codec.startswith("imagecodecs"):
                import_extra("imagecodecs.numcodecs", "zarr", codec).register_codecs([codec], verbose=False)
        zarr = import_extra("zarr", "zarr", "Reading a zarr replay buffer")
        with parsing(self._name, "a zarr array", (ValueError, TypeError, KeyError)):
            self._array = zarr.open_array(path.absolute(), mode="r")
        self.shape, self.chunks, self.dtype = self._array.shape, self._array.chunks, self._array.dtype
        check_column(f"A chunk of {self._name}", self.chunks, self.dtype)
        self._gaps = self._array.nchunks_initialized < self._array.nchunks
        if self._gaps:
            listing.note(f"{self._name} lacks some chunks. Either they were all zeros, or the copy is incomplete.")
        # Push-T keeps its 8-bit colours as floats, and its env gives them as uint8.
        self._bytes = self.dtype.kind == "f" and len(self.shape) == 4 and self.shape[3] == 3

    def __getitem__(self, rows: slice | tuple[()]) -> NDArray[Any]:
        try:
            block = self._array[rows]
        except Exception as error:
            # Each codec has errors of its own.
            raise OSError(f"{self._name} is damaged ({error}). Copy it again.") from error
        if self._gaps and block.ndim > 3 and (block == (self._array.fill_value or 0)).all():
            raise OSError(f"{self._name} lacks these frames.")
        exact = self._bytes and (block.round().clip(0, 255) == block).all()
        if rows and rows.start == 0:
            self._bytes = exact and block.max() > 1
        return block.astype(np.uint8) if exact and self._bytes else block


def _headers(listing: Listing, path: Path) -> list[dict[str, Any]]:
    """Those of an array, in zarr 2 and 3. A group has none."""
    headers = [listing.json(file, dict[str, Any]) for file in (path / ".zarray", path / "zarr.json") if file.exists()]
    return headers if any("shape" in header for header in headers) else []


def _codecs(header: Any) -> Iterator[str]:
    """Every codec that this part of a header names, those within a shard too."""
    if isinstance(header, dict):
        yield from (str(header[key]) for key in ("id", "name") if key in header)
        header = [value for value in header.values() if not isinstance(value, str)]
    if isinstance(header, str):
        yield header
    elif isinstance(header, list):
        for part in header:
            yield from _codecs(part)


def read_replay_buffers(listing: Listing) -> Recording | None:
    found = {root: _ends(listing, root) for root in listing.folders if root / _ENDS in listing.folders}
    if not found:
        return None
    entries = (entry for root, ends in found.items() for entry in _entries(listing, root, ends))
    paths = [root / part for root in found for part in ("data", _ENDS, "zarr.json", "meta/zarr.json")]
    return Recording(sum(int(ends.max(initial=0)) for ends in found.values()), entries, paths)


def _ends(listing: Listing, root: Path) -> NDArray[Any]:
    array = _Array(listing, root / _ENDS)
    check_column(_ENDS, array.shape, array.dtype)
    if len(array.shape) != 1 or array.dtype.kind not in "iuf":
        raise LatentpilotError(f"{listing.prefix(root)}{_ENDS} is not a list of numbers. Correct it.")
    return array[:].astype(np.int64)


def _entries(listing: Listing, root: Path, ends: NDArray[Any]) -> Iterator[Entry]:
    data, index, lengths = root / "data", listing.prefix(root) + _ENDS, np.diff(ends, prepend=0)
    paths = [path for path in listing.folders if path.is_relative_to(data) and _headers(listing, path)]
    arrays = {path.relative_to(data).as_posix(): _Array(listing, path) for path in paths}
    for key, array in arrays.items():
        if (lengths < 0).any() or array.shape[:1] != (lengths.sum(),):
            raise LatentpilotError(f"{index} does not rise to the length of data/{key}, {array.shape}. Correct it.")
    if not lengths.all():
        listing.note(f"Empty episodes in {index} are skipped: {(lengths == 0).sum():,}.")
    cameras, others = sort_arrays(name := listing.name(data), arrays, listing.note)
    advice = "If they are videos beside it, add them with real_data_to_replay_buffer."
    return moments(name, cameras, others, listing.note, np.repeat(np.arange(len(ends)), lengths), advice=advice)
