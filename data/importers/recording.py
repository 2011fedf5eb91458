"""What every format's reader hands to the import."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from ..spec import Layout


class Picture(NamedTuple):
    """One camera's frame. `decode` gives it in `layout`, or None if it is damaged, and may be called much later."""

    name: str
    decode: Callable[[], NDArray[Any] | None]
    layout: Layout = "HWC"


Pictures = Mapping[str, Picture]


class Moment(NamedTuple):
    """One row of the dataset. An episode's moments are consecutive; `values` are as in `DatasetWriter.add`."""

    episode: Hashable
    pictures: Pictures
    values: dict[str, ArrayLike]


class Skipped(NamedTuple):
    """A file or a record that gives no frame."""

    name: str


Entry = Moment | Skipped


class Recording(NamedTuple):
    """A source's contents, read lazily and once. `length` is an estimate.

    The pictures of a `portable` one are files that any process can decode, in any order.
    """

    length: int
    entries: Iterable[Entry]
    portable: bool = False


def lost() -> None:
    """The `decode` of a frame that is known to be damaged."""
