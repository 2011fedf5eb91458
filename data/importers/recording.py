"""What every format's reader hands to the import."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from ..spec import Layout
from ..system.progress import say

Decode = Callable[[], NDArray[Any] | None]


class Picture(NamedTuple):
    """One camera's frame. `decode` gives it in `layout`, or None if it is damaged, and may be called much later."""

    name: str
    decode: Decode
    layout: Layout = "HWC"


Pictures = Mapping[str, Picture]


class Moment(NamedTuple):
    """One row of the dataset. An episode's moments are consecutive; `values` are as in `DatasetWriter.add`."""

    episode: Hashable
    pictures: Pictures
    values: dict[str, ArrayLike]


class Skipped(NamedTuple):
    """A file or a record that gives no frame. `advice` is shown if nothing else does either."""

    name: str
    advice: str = "Copy it again."


Entry = Moment | Skipped


class Recording(NamedTuple):
    """A source's contents, read lazily and once. `length` is an estimate.

    `paths` are the files and folders that it stands for: the user is told of any others.
    The pictures of a `portable` one are files that any process can decode, in any order.
    """

    length: int
    entries: Iterable[Entry]
    paths: Sequence[Path]
    portable: bool = False


class Notes:
    """What an import left out or had to guess. Each note is said once, however many episodes give cause."""

    def __init__(self) -> None:
        self.said: dict[str, None] = {}

    def __call__(self, note: str) -> None:
        if note not in self.said:
            self.said[note] = None
            say(note)


def some(names: Sequence[str]) -> str:
    """The first few of a list that may be long."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def lost() -> None:
    """The `decode` of a frame that is known to be damaged."""
