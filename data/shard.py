"""The layout of one dataset shard, shared by the reader and the writer."""

import zlib
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from .envs.recipe import Recipe
from .files import Contents
from .spec import FrameSpec
from .stored import Record

KIND = "dataset"
VERSION = 1
HEADER = "latentpilot"
SHARDS = "shard-*.h5"
DATASET_FILES = Contents(marker=SHARDS, result=SHARDS)


class ShardHeader(Record, frozen=True):
    """Episode numbers count within one `recording`: the shards of one writer."""

    recording: str
    cameras: dict[str, FrameSpec]
    recipe: Recipe | None
    kind: str = KIND
    version: int = VERSION


def deflate(frame: NDArray[Any]) -> bytes:
    """One frame as a chunk of HDF5's standard gzip filter. ISA-L writes it many times faster than HDF5 would."""
    raw = np.ascontiguousarray(frame).data
    packed = isal_zlib.compress(raw, 1)
    # Camera noise barely shrinks. A stored stream reads back faster, and keeps the checksum.
    return packed if len(packed) < 0.75 * frame.nbytes else zlib.compress(raw, 0)


def inflate(chunk: bytes, into: NDArray[Any]) -> None:
    try:
        raw = isal_zlib.decompress(chunk, bufsize=into.nbytes)
    except isal_zlib.error as error:  # pyright: ignore[reportGeneralTypeIssues]
        raise ValueError(error) from error
    into.reshape(-1)[:] = np.frombuffer(raw, into.dtype)
