"""What every format's reader hands to the import."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray


class Picture(NamedTuple):
    """One camera's frame. `decode` runs on another thread, and gives (H, W, C), or None if the frame is damaged."""

    name: str
    decode: Callable[[], NDArray[Any] | None]


@dataclass(frozen=True)
class Moment:
    """One row of the dataset. An episode's moments are consecutive; `values` are as in `DatasetWriter.add`."""

    episode: Hashable
    pictures: Mapping[str, Picture]
    values: Mapping[str, ArrayLike] = field(default_factory=dict)


@dataclass(frozen=True)
class Skipped:
    """A file or a record that gives no frame."""

    name: str


class Recording(NamedTuple):
    """A source's contents, read lazily and once. `length` is an estimate, for showing progress."""

    length: int
    entries: Iterable[Moment | Skipped]
