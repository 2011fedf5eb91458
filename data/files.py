"""Writing results so that a crash, or a mistaken path, loses nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .budget import stop_requested
from .errors import LatentpilotError

PathLike = str | os.PathLike[str]


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.stem}.{os.getpid()}.tmp{path.suffix}")


def commit(temporary: Path, path: Path) -> None:
    """Give a finished file its name, durably: the contents reach the disk first, then the folder's entry."""
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    temporary.replace(path)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        yield temporary
        commit(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def check_file_free(path: Path, force: bool) -> None:
    """Fail now, not after the work, if the file may not or cannot be written."""
    if path.is_dir():
        raise LatentpilotError(f"{path} is a folder. Give a file name.")
    if path.exists() and not force:
        raise LatentpilotError(f"{path} already exists. Choose another name, or replace it with --force.")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


class Contents(NamedTuple):
    """Globs of what latentpilot writes into a kind of folder."""

    # Written first, so that even a killed command's folder is known as ours.
    marker: str
    # Present once the folder is of use.
    result: str
    others: tuple[str, ...] = ()


class OutputFolder:
    """A folder for a command's result. With `force`, the old result stays until the new one is whole.

    Only what `contents` lists is ever removed. Write into `path`. After the block `path` is where the result lies:
    the folder itself, unless a replacement was cut short and so was left beside it.
    """

    def __init__(self, folder: PathLike, contents: Contents, force: bool) -> None:
        self.path = self._folder = Path(folder)
        self._contents = contents
        if self.path.exists() and not self.path.is_dir():
            raise LatentpilotError(f"{folder} is a file. Give a folder name.")
        self._occupied = any(not entry.name.startswith(".") for entry in self.path.glob("*"))
        if self._occupied and not any(self.path.glob(contents.marker)):
            raise LatentpilotError(f"{folder} already exists and holds other files. Choose a new or empty folder.")
        if self._occupied and not force:
            raise LatentpilotError(f"{folder} already exists. Choose another name, or replace it with --force.")

    def __enter__(self) -> "OutputFolder":
        self._made = self._occupied or not self.path.exists()
        if self._occupied:
            folder = self._folder.resolve()
            self.path = Path(tempfile.mkdtemp(prefix=f"{folder.name}.new-", dir=folder.parent))
        self.path.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not any(self.path.glob(self._contents.result)):
            self._remove_ours(self.path)
            if self._made and not any(self.path.iterdir()):
                self.path.rmdir()
        elif self._occupied and error is None and not stop_requested():
            self._remove_ours(self._folder)
            for entry in list(self.path.iterdir()):
                shutil.move(entry, self._folder / entry.name)
            self.path.rmdir()
            self.path = self._folder

    def _remove_ours(self, folder: Path) -> None:
        for pattern in (self._contents.result, *self._contents.others, self._contents.marker):
            for entry in list(folder.glob(pattern)):
                entry.unlink()
