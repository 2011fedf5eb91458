"""What every format's reader is given, a `Listing` of the source's files, and the `Recording` that it hands back."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, get_origin

import msgspec
from numpy.typing import ArrayLike, NDArray

from ..errors import LatentpilotError
from ..spec import Layout
from ..system.progress import say

T = TypeVar("T")
MAX_DEPTH = 32
# json recurses once for each level of nesting.
UNREADABLE = (ValueError, RecursionError, msgspec.ValidationError)

_DIGITS = re.compile(r"\d+")
_DOTTED = re.compile(r"\d+(?:\.\d+)*")

Decode = Callable[[], NDArray[Any] | None]


class Picture(NamedTuple):
    """One camera's frame. `decode` gives it in `layout`, or None if it is damaged, and may be called much later."""

    name: str
    decode: Decode
    layout: Layout = "HWC"

    def changed(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Picture":
        return self._replace(decode=lambda: None if (frame := self.decode()) is None else change(frame))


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


class Listing(NamedTuple):
    """The visible files' names in `root` and in each folder below it."""

    root: Path
    folders: dict[Path, list[str]]
    note: Notes

    def name(self, path: Path) -> str:
        """What messages call a file. The root is left out, because an archive's is temporary."""
        return path.relative_to(self.root).as_posix()

    def prefix(self, folder: Path) -> str:
        """What goes before a file's name in `folder`. Joining strings is far quicker than `name` for each frame."""
        return "" if folder == self.root else f"{self.name(folder)}/"

    def ending_in(self, endings: tuple[str, ...]) -> list[Path]:
        return [folder / file for folder, files in self.folders.items() for file in files if has_ending(file, endings)]

    def how_many(self, endings: tuple[str, ...]) -> int:
        return sum(has_ending(file, endings) for files in self.folders.values() for file in files)

    def json(self, path: Path, kind: type[T], form: str = "the UTF-8 JSON that it should be") -> T:
        """A list or a tuple is read from one JSON value a line."""
        with parsing(self.name(path), form):
            if get_origin(kind) in (list, tuple):
                return msgspec.convert([parse_json(line) for _, line in lines(path)], kind, strict=False)
            return msgspec.convert(parse_json(path.read_text("utf-8-sig")), kind, strict=False)

    def outside(self, paths: Iterable[Path], endings: tuple[str, ...]) -> list[str]:
        """The files that have none of these endings, and are neither among these paths nor below one."""
        taken = set(paths)
        return [
            self.prefix(folder) + file
            for folder, files in self.folders.items()
            if taken.isdisjoint([folder, *folder.parents])
            for file in files
            if not has_ending(file, endings) and folder / file not in taken
        ]


def has_ending(file: str, endings: tuple[str, ...]) -> bool:
    return file.lower().endswith(endings)


def list_files(root: Path, note: Notes) -> Listing:
    """Linked folders are followed, each once. A file is listed as the only one in its folder."""
    if not root.is_dir():
        return Listing(root.parent, {root.parent: [root.name]}, note)
    folders: dict[Path, list[str]] = {}
    seen: set[str] = set()
    for folder, children, files in os.walk(root, onerror=_reraise, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        if len(Path(folder).parts) - len(root.parts) > MAX_DEPTH:
            raise LatentpilotError(f"its folders nest more than {MAX_DEPTH} deep. Give one that is nearer the frames.")
        children[:] = _visible_in_order(children)
        folders[Path(folder)] = _visible_in_order(files)
    return Listing(root, folders, note)


def _reraise(error: OSError) -> NoReturn:
    raise error


def _visible_in_order(names: list[str]) -> list[str]:
    return in_order(name for name in names if not name.startswith(".") and name != "__MACOSX")


def in_order(names: Iterable[str]) -> list[str]:
    """By the numbers in them: 2 before 10, and 7.15 before 7.2 unless the digits after the dot are a count."""
    names = sorted(names)
    fractions = re.findall(r"\d\.(\d+)", "/".join(names))
    long = [digits for digits in fractions if len(digits) > 1]
    # A printed float never ends as 7.10 does, and a count never starts as 7.05 does. At a fixed width they sort alike.
    counts = any(digits[-1] == "0" for digits in long) and not any(digits[0] == "0" for digits in long)
    # Padding keeps each key one string, which sorts a large folder in little memory.
    if fractions and not counts:
        return sorted(names, key=lambda name: _DOTTED.sub(_padded_decimal, name.casefold()))
    return sorted(names, key=lambda name: _DIGITS.sub(lambda number: number[0].zfill(20), name.casefold()))


def _padded_decimal(number: re.Match[str]) -> str:
    whole, *rest = number[0].split(".")
    return whole.zfill(20) + ("".join(part.zfill(20) for part in rest) if rest[1:] else "".join(rest).ljust(20, "0"))


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'"{key}" is given twice')
    return table


# Not msgspec's parser, which refuses the NaN that Python programs write.
parse_json = json.JSONDecoder(object_pairs_hook=_once_each).decode


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


@contextmanager
def parsing(name: str, form: str, errors: tuple[type[Exception], ...] = UNREADABLE) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise LatentpilotError(f"{name} is not {form} ({error}). Copy it again.") from error
