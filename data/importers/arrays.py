"""An episode that is stored as named arrays with one row a step, as in npz, Minari and robomimic."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..dataset.shard import check_frame_size
from ..errors import LatentpilotError
from ..spec import Layout, infer_spec
from .recording import Moment, Picture, lost

MAX_COLUMN_BYTES = 512 << 20

Decode = Callable[[], NDArray[Any] | None]


class Camera(NamedTuple):
    """`frames` gives a `Picture.decode` for each of `length` frames."""

    length: int
    layout: Layout
    frames: Iterator[Decode]


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf"


def frame_layout(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout | None:
    """The layout of an array's rows, if they are frames."""
    try:
        spec = infer_spec(shape[1:], dtype) if is_numeric(dtype) and len(shape) > 2 else None
    except LatentpilotError as error:
        raise LatentpilotError(
            f"{name} has frames of shape {shape[1:]}, whose channels could be first or last. "
            "Save each camera as an array of its own."
        ) from error
    if spec is None:
        return None
    check_frame_size(name, spec.hwc, dtype)
    return spec.layout


def held(frame: NDArray[Any]) -> Decode:
    return partial(np.asarray, frame, np.uint8 if frame.dtype == bool else frame.dtype.newbyteorder("="))


def check_column(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Frames are streamed, but an episode's other arrays are read whole."""
    if math.prod(shape) * dtype.itemsize > MAX_COLUMN_BYTES:
        raise LatentpilotError(
            f"{name} is {dtype} {shape}: not frames, and over the limit of {MAX_COLUMN_BYTES >> 20} MiB for one "
            "episode's readings. Split the episode, or leave that array out."
        )


def joined(parts: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """An action that comes in named parts, as one vector a step."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    return np.concatenate([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts.values()], axis=1)


def no_frames(name: str, advice: str) -> LatentpilotError:
    return LatentpilotError(f"{name} holds no images. {advice}")


def moments(
    name: str, cameras: Mapping[str, Camera], columns: Mapping[str, NDArray[Any]], parts: NDArray[Any] | None = None
) -> Iterator[Moment]:
    """`columns` have the dataset's names, and a row for each frame or for each but the last.

    `parts` numbers each frame's episode, if there are several.
    """
    length, columns = max(camera.length for camera in cameras.values()), dict(columns)
    for key, rows in [*((k, c.length) for k, c in cameras.items()), *((k, len(c)) for k, c in columns.items())]:
        if rows not in (length, length - 1):
            raise LatentpilotError(
                f'{name} has {length:,} frames, but {rows:,} rows of "{key}", so they cannot be paired. Correct it.'
            )
    for key in ("reward", "terminal"):
        if key in columns and columns[key].size == len(columns[key]):
            columns[key] = columns[key].reshape(-1)
    if "terminal" in columns:
        ends = np.asarray(columns["terminal"].any(tuple(range(1, columns["terminal"].ndim))), bool)
        # Where the frame after the last action was kept, it is that frame which ends the episode.
        columns["terminal"] = np.concatenate([np.zeros(length - len(ends), bool), ends])
    for step in range(length):
        episode: Hashable = name if parts is None else (name, int(parts[step]))
        pictures = {
            key: Picture(f"{name} {key}[{step}]", next(camera.frames, lost), camera.layout)
            for key, camera in cameras.items()
        }
        values: dict[str, ArrayLike] = {key: column[step] for key, column in columns.items() if step < len(column)}
        yield Moment(episode, pictures, values)
