"""Reads a dataset folder as one sequence of frames, episode after episode."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, unquote

import h5py
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import LatentpilotError
from ..spec import FrameSpec
from ..system.files import PathLike
from ..system.folders import current
from ..system.progress import say
from ..system.stored import parse_header
from .shard import HEADER, KIND, SHARDS, VERSION, ShardHeader, check_frame_size, inflate

# Well under macOS's default limit of 256 open files.
_OPEN_SHARDS = 128
# Deflate cannot shrink anything by more.
_BEST_RATIO = 1032


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise LatentpilotError(
            f"{path} is damaged ({error}). Copy it again, or move it away to use the rest of the dataset."
        ) from error


def _open_frames(path: Path, key: str) -> h5py.h5d.DatasetID:
    return _array(h5py.File(path, "r"), f"frames/{key}").id


def _find(file: h5py.File, name: str) -> object:
    """Looks in both places where `array_paths` may have put it."""
    return next((file[path] for path in (quote(name, safe=""), name) if path in file), None)


def _array(file: h5py.File, name: str) -> h5py.Dataset:
    array = _find(file, name)
    if not isinstance(array, h5py.Dataset) or not array.shape or array.dtype.kind not in "biuf":
        raise ValueError(f'"{name}" is not an array of numbers')
    return array


def _read(file: h5py.File, name: str) -> NDArray[Any]:
    array = _array(file, name)
    # HDF5 lets a tiny file declare an array of any size.
    if array.nbytes > 16 * file.id.get_filesize():
        raise ValueError(f'"{name}" claims more rows than the file can hold')
    if len(array) != len(_array(file, "step")):
        raise ValueError(f'"{name}" and "step" differ in length')
    return array[()]


def _read_header(file: h5py.File, path: Path) -> ShardHeader:
    if HEADER not in file.attrs:
        raise LatentpilotError(f"{path} is an HDF5 file, but not a latentpilot shard. Move it out of the dataset.")
    header = parse_header(cast(str, file.attrs[HEADER]), ShardHeader, KIND, VERSION, path)
    rows = len(_array(file, "step"))
    if not rows or not header.cameras:
        raise ValueError("it has no frames")
    for key, spec in header.cameras.items():
        check_frame_size(str(path), spec.hwc, spec.dtype)
        frames = _array(file, f"frames/{key}")
        if (frames.shape, frames.dtype, frames.chunks) != ((rows, *spec.hwc), spec.dtype, (1, *spec.hwc)):
            raise ValueError(f'its header says that "{key}" is {rows:,} chunks of {spec}, which it is not')
        if math.prod(frames.shape) * frames.dtype.itemsize > _BEST_RATIO * file.id.get_filesize():
            raise ValueError("it claims more frames than the file can hold")
    return header


class Dataset:
    """The frames in one or more dataset folders. Only an index is held in memory.

    `episode[i]` is frame i's episode, counted from 0; an episode's frames are consecutive and in order.
    `columns` names what `column` can read. `name` is what messages call it, if not its folders.
    """

    def __init__(self, folder: PathLike, *more: PathLike, name: str | None = None) -> None:
        self.folders = [Path(path) for path in (folder, *more)]
        self._name = name or ", ".join(map(str, self.folders))
        # A shard that is named twice would put the same frames in training and validation.
        self._shards = list({shard.name: shard for path in self.folders for shard in _find_shards(path)}.values())
        self._open = lru_cache(_OPEN_SHARDS)(_open_frames)
        self.cameras: dict[str, FrameSpec] = {}
        self.columns: list[str] = []
        headers: list[ShardHeader] = []
        recordings: dict[str, int] = {}
        index: list[NDArray[np.int64]] = []
        for number, path in enumerate(self._shards):
            with _reading(path), h5py.File(path, "r") as file:
                header = _read_header(file, path)
                episode, step = _read(file, "episode"), _read(file, "step")
                file.visititems(self._note_column)
                recording = recordings.setdefault(header.recording, len(recordings))
                index.append(np.stack(np.broadcast_arrays(recording, episode, step, number, np.arange(len(step)))))
            self.check_cameras(header.cameras, str(path))
            self.cameras = {key: self.cameras.get(key, spec).covering(spec) for key, spec in header.cameras.items()}
            headers.append(header)
        self.recipe, self.schema, self.actions = headers[0].recipe, headers[0].schema, headers[0].actions
        table = np.concatenate(index, axis=1)
        recording, episode, step, self._shard, self._row = table[:, np.lexsort(table[2::-1])]
        # A gap in the steps, left by a shard that was moved away, splits an episode in two.
        starts = (np.diff(recording) != 0) | (np.diff(episode) != 0) | (np.diff(step) != 1)
        self.episode: NDArray[np.int64] = np.concatenate([[0], np.cumsum(starts)])

    def _note_column(self, path: str, item: object) -> None:
        name = path if "/" in path else unquote(path)
        known = name in ("episode", "step", *self.columns) or name.startswith("frames/")
        if isinstance(item, h5py.Dataset) and not known:
            self.columns.append(name)

    def __len__(self) -> int:
        return len(self.episode)

    def __str__(self) -> str:
        return self._name

    def close(self) -> None:
        """Let go of the files. Reading opens them again."""
        self._open.cache_clear()

    @property
    def episodes(self) -> int:
        return int(self.episode[-1]) + 1

    def check_cameras(self, cameras: Mapping[str, FrameSpec], source: str) -> None:
        """Refuse frames that cannot share a dataset with ours."""
        ours = self.cameras
        if ours and (ours.keys() != cameras.keys() or not all(ours[key].same_frames(cameras[key]) for key in ours)):
            ours, theirs = (", ".join(f'"{key}" {spec}' for key, spec in side.items()) for side in (ours, cameras))
            raise LatentpilotError(f"{source} has frames {theirs}, but {self} has {ours}. Keep them apart.")

    def camera(self, key: str | None = None) -> str:
        """Check a camera's key. None stands for the only camera."""
        if key is None and len(self.cameras) == 1:
            return next(iter(self.cameras))
        if key is None or key not in self.cameras:
            raise LatentpilotError(f"{self} has the cameras {', '.join(self.cameras)}. Name one of them as the key.")
        return key

    def frames(self, indices: ArrayLike | slice, key: str | None = None) -> NDArray[Any]:
        """Read frames (n, H, W, C) exactly as they were recorded. Indices may repeat, and be in any order."""
        key = self.camera(key)
        where = indices if isinstance(indices, slice) else np.atleast_1d(indices) if np.size(indices) else slice(0)
        shards, rows = self._shard[where], self._row[where]
        frames = np.empty((len(rows), *self.cameras[key].hwc), self.cameras[key].dtype)
        for number in set(shards.tolist()):
            with _reading(path := self._shards[number]):
                chunks = self._open(path, key)
                for position in np.flatnonzero(shards == number).tolist():
                    inflate(chunks.read_direct_chunk((rows[position], 0, 0, 0))[1], frames[position])
        return frames

    def column(self, name: str) -> NDArray[Any]:
        """One value per frame of "action", "reward", "terminal" or "sensors/NAME"; NaN where it is unknown."""
        column = None
        for number, path in enumerate(self._shards):
            with _reading(path), h5py.File(path, "r") as file:
                if not isinstance(_find(file, name), h5py.Dataset):
                    continue
                values = _read(file, name)
            if column is None:
                column = np.full((len(self), *values.shape[1:]), np.nan, values.dtype)
            if column.shape[1:] != values.shape[1:]:
                raise LatentpilotError(f'"{name}" has different shapes in the recordings of {self}.')
            here = self._shard == number
            column[here] = values[self._row[here]]
        if column is None:
            raise LatentpilotError(f'{self} has no "{name}"; it has {", ".join(self.columns) or "frames alone"}.')
        return column


def is_dataset(path: PathLike) -> bool:
    return any(current(Path(path)).glob(SHARDS))


def _find_shards(folder: Path) -> list[Path]:
    if not folder.is_dir():
        problem = "is a file, but a dataset is a folder" if folder.exists() else "does not exist"
    elif shards := sorted(current(folder).glob(SHARDS)):
        if others := sorted(path.name for path in set(current(folder).glob("shard-*.h5")) - set(shards)):
            say(f"Left out of {folder}, as latentpilot gives no shard such a name: {', '.join(others)}")
        return shards
    else:
        problem = "holds no recorded frames"
    raise LatentpilotError(f"{folder} {problem}. Make a dataset with latentpilot collect or latentpilot import.")
