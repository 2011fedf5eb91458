"""A shard on its way to the disk: first its frames, then its columns and header, then the rename.

The halves are apart so that an import's worker process can write the frames, and its parent the rest.
"""

import errno
import io
import os
import secrets
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from ..errors import LatentpilotError
from ..spec import FrameSpec
from ..system.files import commit, make_folder
from ..system.stored import dump_header
from .shard import HEADER, UNFINISHED, Deflater, ShardHeader, array_paths, check_frame_size


class Row(NamedTuple):
    episode: int
    step: int
    values: dict[str, ArrayLike]


def new_recording() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}"


def shard_path(folder: Path, recording: str, number: int) -> Path:
    return folder / f"shard-{recording}-{number:05}.h5"


@contextmanager
def drafting_in(folder: Path) -> Iterator[None]:
    """Hold this while a draft exists. A writer that finds itself alone removes the drafts that killed ones left."""
    make_folder(folder)
    with ExitStack() as stack:
        if sys.platform == "win32":
            # Windows refuses to remove a file that is open.
            _sweep(folder)
        else:
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            with suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _sweep(folder)
            # Where there are no locks, as on some network drives, nobody sweeps either.
            with suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_SH)
        yield


def _sweep(folder: Path) -> None:
    for draft in list(folder.glob(UNFINISHED)):
        with suppress(OSError):
            draft.unlink()


def _unwritable(path: Path, error: OSError) -> LatentpilotError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "Free some space, or write to another disk." if full else "Check the folder and its disk."
    return LatentpilotError(f"{path.parent} cannot take more frames: {error.strerror}. {advice}")


class _Disk(io.FileIO):
    """Hides a failed write from HDF5, which could no longer close the file, and may crash at exit."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0

    def check(self) -> None:
        if self.failure:
            raise _unwritable(Path(str(self.name)), self.failure) from self.failure


@contextmanager
def _writing(path: Path, new: bool) -> Iterator[tuple[h5py.File, _Disk]]:
    try:
        disk = _Disk(path, "x+" if new else "r+")
    except OSError as error:
        raise _unwritable(path, error) from error
    with disk:
        try:
            with h5py.File(disk, "w" if new else "r+") as file:
                yield file, disk
        finally:
            disk.check()


class ShardWriter:
    """Writes up to `most` frames per camera, each (H, W, C), into a new file. Use it in a `with` block."""

    def __init__(self, path: Path, cameras: Mapping[str, FrameSpec], most: int) -> None:
        for key, spec in cameras.items():
            check_frame_size(f'The camera "{key}"', spec.hwc, spec.dtype)
        self.rows = 0
        self._cameras = dict(cameras)
        self._deflaters = {key: Deflater() for key in cameras}
        self._ranges = {
            key: (np.full(spec.hwc[2], np.inf), np.full(spec.hwc[2], -np.inf))
            for key, spec in cameras.items()
            if spec.dtype != "uint8"
        }
        with ExitStack() as stack:
            file, self._disk = stack.enter_context(_writing(path, new=True))
            names = array_paths([f"frames/{key}" for key in cameras])
            self._frames = {
                key: file.create_dataset(name, (most, *spec.hwc), spec.dtype, chunks=(1, *spec.hwc), compression="gzip")
                for (key, spec), name in zip(cameras.items(), names, strict=True)
            }
            self._open = stack.pop_all()

    def add(self, frames: Mapping[str, Any]) -> None:
        for key, frame in frames.items():
            chunk = frame if isinstance(frame, bytes) else self._deflaters[key](frame)
            self._frames[key].id.write_direct_chunk((self.rows, 0, 0, 0), chunk)
        self._disk.check()
        for key, (low, high) in self._ranges.items():
            planes = frames[key].reshape(-1, len(low)).T.astype(np.float64, order="C")
            finite = np.isfinite(planes)
            np.minimum(low, planes.min(1, where=finite, initial=np.inf), out=low)
            np.maximum(high, planes.max(1, where=finite, initial=-np.inf), out=high)
        self.rows += 1

    def finish(self, rows: int) -> dict[str, FrameSpec]:
        """Close the file at this many rows, and give the cameras with their measured ranges."""
        with self._open:
            for frames in self._frames.values():
                frames.resize(rows, axis=0)
        cameras = dict(self._cameras)
        for key, bounds in self._ranges.items():
            low, high = (tuple(np.nan_to_num(bound, posinf=0, neginf=0).tolist()) for bound in bounds)
            cameras[key] = replace(cameras[key], low=low, high=high)
        return cameras

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()


def commit_draft(draft: Path, path: Path, header: ShardHeader, rows: Sequence[Row]) -> None:
    """Make a finished draft the shard at `path`."""
    columns = _columns(rows)
    with _writing(draft, new=False) as (file, _):
        for name, column in zip(array_paths(columns), columns.values(), strict=True):
            file.create_dataset(name, data=column, fletcher32=True)
        file.attrs[HEADER] = dump_header(header)
    try:
        commit(draft, path)
    except OSError as error:
        raise _unwritable(path, error) from error


def _columns(rows: Sequence[Row]) -> dict[str, NDArray[Any]]:
    episodes, steps, _ = zip(*rows, strict=True)
    columns = {"episode": np.array(episodes, np.int64), "step": np.array(steps, np.int64)}
    known: dict[str, dict[int, ArrayLike]] = defaultdict(dict)
    for index, row in enumerate(rows):
        for name, value in row.values.items():
            known[name][index] = value
    for name, by_row in known.items():
        values = np.array(list(by_row.values()))
        columns[name] = np.full((len(rows), *values.shape[1:]), np.nan, np.result_type(values, np.float32))
        columns[name][list(by_row)] = values
    return {name: column for name, column in columns.items() if column.size}
