"""Writes a dataset one shard at a time: first its frames, then its columns and header, then the rename.

The halves are apart so that an import's worker process can write the frames, and its parent the rest.
"""

import errno
import io
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from ..envs.actions import ActionMap
from ..envs.recipe import Recipe
from ..errors import LatentpilotError
from ..schema import Schema
from ..spec import FrameSpec
from ..system.files import PathLike, commit, make_folder, temporary_name
from ..system.locks import in_use
from ..system.stored import dump_header
from .shard import HEADER, UNFINISHED, Deflater, ShardHeader, array_paths, check_frame_size

SHARD_FRAMES = 10_000
SHARD_SECONDS = 20.0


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
    with suppress(LatentpilotError), in_use(folder, alone=True) as alone:
        for draft in list(folder.glob(UNFINISHED)) if alone else ():
            with suppress(OSError):
                draft.unlink()
    with in_use(folder):
        yield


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


class ShardWriter(AbstractContextManager["ShardWriter"]):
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


class DatasetWriter(AbstractContextManager["DatasetWriter"]):
    """Adds frames to a folder, which other writers may share. Use it in a `with` block.

    Episodes may be interleaved: number them as you like, and add each one's frames in order.
    """

    def __init__(
        self,
        folder: PathLike,
        cameras: Mapping[str, FrameSpec],
        recipe: Recipe | None = None,
        schema: Schema | None = None,
        actions: ActionMap | None = None,
    ) -> None:
        self.folder = Path(folder)
        self.frames = 0
        self._cameras = dict(cameras)
        self._source = recipe, schema, actions
        self._recording = new_recording()
        self._shards = 0
        self._lengths: dict[int, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._draft: ShardWriter | None = None
        self._rows: list[Row] = []
        self._opened = 0.0
        self._cleanup = ExitStack()

    @property
    def episodes(self) -> int:
        return len(self._lengths)

    def add(self, episode: int, frames: Mapping[str, Any], values: Mapping[str, ArrayLike] = {}) -> None:
        """Add one frame per camera, in its source's layout. A uint8 one may be what `Deflater` made of it.

        `values` may hold "action" (taken at this frame), "reward" (that followed), "terminal" and "sensors/NAME".
        What a row lacks is stored as NaN.
        """
        checked = {
            key: frame if isinstance(frame := frames[key], bytes) else spec.channels_last(frame[None])[0]
            for key, spec in self._cameras.items()
        }
        arrays: dict[str, Any] = {name: np.array(value) for name, value in values.items()}
        for name, array in arrays.items():
            if (shape := array.shape) != self._shapes.setdefault(name, shape):
                raise LatentpilotError(
                    f'"{name}" changed its shape from {self._shapes[name]} to {shape} between frames.'
                )
        draft = self._draft or self._open()
        try:
            draft.add(checked)
        except LatentpilotError:
            self._draft = None
            self._cleanup.close()
            raise
        step = self._lengths.get(episode, 0)
        self._rows.append(Row(episode, step, arrays))
        self._lengths[episode] = step + 1
        self.frames += 1
        if len(self._rows) >= SHARD_FRAMES or time.monotonic() - self._opened > SHARD_SECONDS:
            self.flush()

    def _open(self) -> ShardWriter:
        self._shards += 1
        with ExitStack() as stack:
            stack.enter_context(drafting_in(self.folder))
            stack.callback(temporary_name(self._path).unlink, missing_ok=True)
            self._draft = stack.enter_context(ShardWriter(temporary_name(self._path), self._cameras, SHARD_FRAMES))
            self._cleanup = stack.pop_all()
        self._rows, self._opened = [], time.monotonic()
        return self._draft

    @property
    def _path(self) -> Path:
        return shard_path(self.folder, self._recording, self._shards - 1)

    def flush(self) -> None:
        """Commit the open shard."""
        draft, self._draft = self._draft, None
        with self._cleanup:
            if draft is not None and self._rows:
                header = ShardHeader(self._recording, draft.finish(len(self._rows)), *self._source)
                commit_draft(temporary_name(self._path), self._path, header, self._rows)

    def __exit__(self, *_: object) -> None:
        self.flush()
