"""Streams frames into a dataset folder, one atomically committed shard at a time."""

import secrets
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from .envs.recipe import Recipe
from .errors import LatentpilotError
from .files import PathLike, commit, temporary_name
from .shard import HEADER, ShardHeader, deflate
from .spec import FrameSpec
from .stored import dump_header

SHARD_FRAMES = 10_000
SHARD_SECONDS = 20.0


class DatasetWriter:
    """Adds frames to a folder, which other writers may share. Use it in a `with` block.

    Episodes may be interleaved: number them as you like, and add each one's frames in order.
    """

    def __init__(self, folder: PathLike, cameras: Mapping[str, FrameSpec], recipe: Recipe | None = None) -> None:
        self.folder = Path(folder)
        self.frames = 0
        self._cameras = dict(cameras)
        self._recipe = recipe
        self._recording = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}"
        self._shards = 0
        self._lengths: dict[int, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._shard: _OpenShard | None = None

    @property
    def episodes(self) -> int:
        return len(self._lengths)

    def add(self, episode: int, frames: Mapping[str, NDArray[Any]], values: Mapping[str, ArrayLike] = {}) -> None:
        """Add one frame per camera, in its source's layout.

        `values` may hold "action" (taken at this frame), "reward" (that followed), "terminal" and "sensors/NAME".
        What a row lacks is stored as NaN.
        """
        checked = {key: spec.channels_last(frames[key][None])[0] for key, spec in self._cameras.items()}
        for name, value in values.items():
            if (shape := np.shape(value)) != self._shapes.setdefault(name, shape):
                raise LatentpilotError(
                    f'"{name}" changed its shape from {self._shapes[name]} to {shape} between frames.'
                )
        if self._shard is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._shard = _OpenShard(self.folder / f"shard-{self._recording}-{self._shards:05}.h5", self._cameras)
            self._shards += 1
        step = self._lengths.get(episode, 0)
        self._shard.add(episode, step, checked, values)
        self._lengths[episode] = step + 1
        self.frames += 1
        if len(self._shard.rows) >= SHARD_FRAMES or time.monotonic() - self._shard.opened > SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Commit the open shard."""
        shard, self._shard = self._shard, None
        if shard is not None:
            shard.close(self._recording, self._recipe)

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


class _OpenShard:
    def __init__(self, path: Path, cameras: dict[str, FrameSpec]) -> None:
        self.opened = time.monotonic()
        self.rows: list[tuple[int, int, dict[str, NDArray[Any]]]] = []
        self._path = path
        self._cameras = cameras
        self._file = h5py.File(temporary_name(path), "x")
        self._frames = {
            key: self._file.create_dataset(
                f"frames/{key}", (SHARD_FRAMES, *spec.hwc), spec.dtype, chunks=(1, *spec.hwc), compression="gzip"
            )
            for key, spec in cameras.items()
        }
        self._ranges = {
            key: (np.full(spec.hwc[2], np.inf), np.full(spec.hwc[2], -np.inf))
            for key, spec in cameras.items()
            if spec.dtype != "uint8"
        }

    def add(self, episode: int, step: int, frames: dict[str, NDArray[Any]], values: Mapping[str, ArrayLike]) -> None:
        for key, frame in frames.items():
            self._frames[key].id.write_direct_chunk((len(self.rows), 0, 0, 0), deflate(frame))
        for key, (low, high) in self._ranges.items():
            planes = frames[key].reshape(-1, len(low)).T.astype(np.float64, order="C")
            finite = np.isfinite(planes)
            np.minimum(low, planes.min(1, where=finite, initial=np.inf), out=low)
            np.maximum(high, planes.max(1, where=finite, initial=-np.inf), out=high)
        self.rows.append((episode, step, {name: np.array(value) for name, value in values.items()}))

    def close(self, recording: str, recipe: Recipe | None) -> None:
        try:
            with self._file as file:
                if not self.rows:
                    return
                for frames in self._frames.values():
                    frames.resize(len(self.rows), axis=0)
                for name, column in self._columns().items():
                    file.create_dataset(name, data=column, fletcher32=True)
                file.attrs[HEADER] = dump_header(ShardHeader(recording, self._measured(), recipe))
            commit(temporary_name(self._path), self._path)
        finally:
            temporary_name(self._path).unlink(missing_ok=True)

    def _columns(self) -> dict[str, NDArray[Any]]:
        episodes, steps, rows = zip(*self.rows, strict=True)
        columns = {"episode": np.array(episodes, np.int64), "step": np.array(steps, np.int64)}
        for index, row in enumerate(rows):
            for name, value in row.items():
                if name not in columns:
                    columns[name] = np.full((len(rows), *value.shape), np.nan, np.result_type(value, np.float32))
                columns[name][index] = value
        return {name: column for name, column in columns.items() if column.size}

    def _measured(self) -> dict[str, FrameSpec]:
        cameras = dict(self._cameras)
        for key, bounds in self._ranges.items():
            low, high = (tuple(np.nan_to_num(bound, posinf=0, neginf=0).tolist()) for bound in bounds)
            cameras[key] = replace(cameras[key], low=low, high=high)
        return cameras
