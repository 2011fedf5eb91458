"""The layout of one dataset shard, shared by the reader and the writer."""

import json
import math
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from isal import isal_zlib
from numpy.typing import DTypeLike, NDArray

from ..envs.actions import ActionMap
from ..envs.recipe import Recipe
from ..errors import LatentpilotError
from ..schema import Schema
from ..spec import FrameSpec
from ..system.folders import Contents
from ..system.stored import Record

KIND = "dataset"
VERSION = 1
HEADER = "latentpilot"
SHARDS = "shard-*T*-??????-?????.h5"
UNFINISHED = ".shard-*.latentpilot-tmp.h5"


def _named_by_its_header(path: Path) -> bool:
    """A shard is its own record, so writers on several machines share none. A renamed copy is its owner's."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            recording = json.loads(str(file.attrs[HEADER]))["recording"]
    except (OSError, KeyError, ValueError, TypeError):
        return False
    return path.match(f"shard-{recording}-?????.h5")


DATASET_FILES = Contents((SHARDS,), (), _named_by_its_header, recorded=False)

MAX_SIDE = 8192
MAX_FRAME_BYTES = 256 << 20

# Inflating takes time in step with the packed size. Above this share it is no quicker than decoding a JPEG.
_WORTH_PACKING = 1 / 3
_RETRY_AFTER = 64
_STORED_BLOCK = 0xFFFF


class ShardHeader(Record, frozen=True):
    """Episode numbers count within one `recording`: the shards of one writer."""

    recording: str
    cameras: dict[str, FrameSpec]
    recipe: Recipe | None
    # What an agent observes and chooses from in that env. The other sensors are its hidden state.
    schema: Schema | None = None
    actions: ActionMap | None = None
    kind: str = KIND
    version: int = VERSION


def array_paths(names: Collection[str]) -> list[str]:
    """Where arrays lie in a shard. A name that HDF5 would change, or put inside another array, is percent-encoded."""
    inside = tuple(f"{name}/" for name in names)
    odd = [name.startswith(inside) or "\0" in name or {"", "."} & {*name.split("/")} for name in names]
    return [quote(name, safe="") if is_odd else name for name, is_odd in zip(names, odd, strict=True)]


def check_frame_size(name: str, shape: tuple[int, ...], dtype: DTypeLike = "uint8") -> None:
    """Call it on what a file's header claims, before any memory is set aside."""
    if max(shape) > MAX_SIDE or math.prod(shape) * np.dtype(dtype).itemsize > MAX_FRAME_BYTES:
        raise oversized(f"{name} has frames of {'x'.join(map(str, shape))}")


def oversized(what: str) -> LatentpilotError:
    return LatentpilotError(
        f"{what}, over the limit of {MAX_SIDE} pixels a side and {MAX_FRAME_BYTES >> 20} MiB a frame. "
        "Shrink the frames, or move the file away if it is damaged."
    )


class Deflater:
    """Turns one camera's frames into chunks of HDF5's standard gzip filter, many times faster than HDF5 would."""

    def __init__(self) -> None:
        self._wait = 0

    def __call__(self, frame: NDArray[Any]) -> bytes:
        raw = np.ascontiguousarray(frame).data.cast("B")
        if self._wait:
            self._wait -= 1
        elif len(packed := isal_zlib.compress(raw, 1)) < _WORTH_PACKING * len(raw):
            return packed
        else:
            # Camera noise barely shrinks, and finding that out costs as much as decoding the frame did.
            self._wait = _RETRY_AFTER
        return _stored(raw)


def _stored(raw: memoryview) -> bytes:
    """A zlib stream with no compression, which keeps the checksum. zlib's own level 0 is three times slower."""
    parts: list[bytes | memoryview] = [b"\x78\x01"]
    for start in range(0, len(raw), _STORED_BLOCK):
        block = raw[start : start + _STORED_BLOCK]
        parts += struct.pack("<?HH", start + len(block) == len(raw), len(block), len(block) ^ 0xFFFF), block
    return b"".join([*parts, isal_zlib.adler32(raw).to_bytes(4)])


def inflate(chunk: bytes, into: NDArray[Any]) -> None:
    stream = isal_zlib.decompressobj()
    try:
        raw = stream.decompress(chunk, into.nbytes + 1)
    except isal_zlib.error as error:  # pyright: ignore[reportGeneralTypeIssues]
        raise ValueError(error) from error
    if len(raw) != into.nbytes or not stream.eof:
        raise ValueError("a frame has the wrong length")
    into.reshape(-1)[:] = np.frombuffer(raw, into.dtype)
