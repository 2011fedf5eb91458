"""The files under a folder, in the order that a person would put them."""

import os
import re
from pathlib import Path
from typing import NamedTuple, NoReturn

_NUMBER = re.compile(r"\d+")


class Listing(NamedTuple):
    """The visible files' names in `root` and in each folder below it."""

    root: Path
    folders: dict[Path, list[str]]

    def name(self, path: Path) -> str:
        """What messages call a file. The root is left out, because an archive's is temporary."""
        return path.relative_to(self.root).as_posix()


def list_files(root: Path) -> Listing:
    """Linked folders are followed, each once."""
    folders: dict[Path, list[str]] = {}
    seen: set[str] = set()
    for folder, children, files in os.walk(root, onerror=_reraise, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = _visible_in_order(children)
        folders[Path(folder)] = _visible_in_order(files)
    return Listing(root, folders)


def _reraise(error: OSError) -> NoReturn:
    raise error


def _visible_in_order(names: list[str]) -> list[str]:
    visible = sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")
    return sorted(visible, key=_natural)


def _natural(name: str) -> str:
    # Padding keeps each key one string, which sorts a large folder in little memory.
    return _NUMBER.sub(lambda number: number[0].zfill(20), name.casefold())
