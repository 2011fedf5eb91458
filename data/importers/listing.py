"""The files under a folder, in the order that a person would put them."""

import os
import re
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..errors import LatentpilotError

MAX_DEPTH = 32

_NUMBER = re.compile(r"\d+")


class Listing(NamedTuple):
    """The visible files' names in `root` and in each folder below it."""

    root: Path
    folders: dict[Path, list[str]]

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


def has_ending(file: str, endings: tuple[str, ...]) -> bool:
    return file.lower().endswith(endings)


def list_files(root: Path) -> Listing:
    """Linked folders are followed, each once. A file is listed as the only one in its folder."""
    if not root.is_dir():
        return Listing(root.parent, {root.parent: [root.name]})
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
    return Listing(root, folders)


def _reraise(error: OSError) -> NoReturn:
    raise error


def _visible_in_order(names: list[str]) -> list[str]:
    visible = sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")
    return sorted(visible, key=natural)


def natural(name: str) -> str:
    # Padding keeps each key one string, which sorts a large folder in little memory.
    return _NUMBER.sub(lambda number: number[0].zfill(20), name.casefold())
