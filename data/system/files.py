"""Writing results so that a crash, a second command or a mistaken path loses nothing."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import LatentpilotError
from .budget import stop_requested

PathLike = str | os.PathLike[str]

# What shows, near its start or its end, that latentpilot wrote a file.
ENCODER_MARK = b'"latentpilot":"{'
WRITER = "Written by latentpilot"
_MARK_REACH = 1 << 20
# Inside a folder: a whole new result that is taking the old one's place.
_REPLACEMENT = ".replacement"
UNFINISHED = "unfinished"


def as_paths(given: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    return [] if given is None else [given] if isinstance(given, str | os.PathLike) else list(given)


def claim(path: Path) -> Path:
    """Say that a file is about to be written in place, and not through `atomic`."""
    return path


def discard(folder: Path, pattern: str) -> None:
    """Remove those of our own files in a folder whose names match."""
    for path in folder.glob(pattern):
        path.unlink()


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.stem}.{os.getpid()}.tmp{path.suffix}")


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, durably: a power cut would otherwise take them with all that they hold."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in reversed(missing):
        _sync_folder(path.parent)


def commit(temporary: Path, path: Path) -> None:
    """Give a finished file its name, durably: the contents reach the disk first, then the folder's entry."""
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    temporary.replace(path)
    _sync_folder(path.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    make_folder(path.parent)
    temporary = temporary_name(path)
    try:
        yield temporary
        commit(temporary, path)
    except OSError as error:
        error.filename = error.filename if error.filename not in (None, str(temporary)) else str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _sweep(folder: Path, stem: str) -> None:
    """Under a lock, whatever is half written was left by a command that died."""
    # The second pattern is safetensors' own, and is known to be ours only in a folder of ours.
    for stale in (*folder.glob(f".{stem}.[0-9]*.tmp.*"), *(folder.glob(".tmp??????") if stem == "*" else ())):
        stale.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only command that writes this file or folder. The system frees the lock however the process ends."""
    # It imports asyncio, which commands that only read should not wait for.
    import filelock

    path = path.resolve()
    make_folder(path.parent)
    inside = path.is_dir()
    lock = filelock.FileLock(path / ".lock" if inside else path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise LatentpilotError(f"Another command is writing {path}. Wait for it, or choose another name.") from None
    try:
        _sweep(*((path, "*") if inside else (path.parent, glob.escape(path.stem))))
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def check_file_free(path: Path, force: bool, mark: bytes = WRITER.encode()) -> None:
    """Fail now, not after the work, if the file may not or cannot be written."""
    if path.is_dir():
        raise LatentpilotError(f"{path} is a folder. Give a file name.")
    if path.exists():
        with path.open("rb") as file:
            ends = file.read(_MARK_REACH)
            file.seek(max(len(ends), path.stat().st_size - _MARK_REACH))
            ends += file.read()
        if ends and mark not in ends:
            raise LatentpilotError(f"{path} already exists, and latentpilot did not write it. Choose another name.")
        if not force:
            raise LatentpilotError(f"{path} already exists. Choose another name, or replace it with --force.")
    make_folder(path.parent)
    tempfile.TemporaryFile(dir=path.parent).close()


def current(folder: Path) -> Path:
    """Where a folder's result is read from. It is the folder itself, unless a crash cut a replacement short."""
    return folder / _REPLACEMENT if (folder / _REPLACEMENT).is_dir() else folder


class Contents(NamedTuple):
    """Globs of what latentpilot writes into a kind of folder."""

    # Written first, so that even a killed command's folder is known as ours.
    marker: str
    # Present once the folder is of use.
    result: str
    others: tuple[str, ...] = ()

    def remove(self, folder: Path) -> None:
        for pattern in (self.result, *self.others, self.marker):
            for entry in list(folder.glob(pattern)):
                entry.unlink()

    def settle(self, folder: Path) -> None:
        """Finish a replacement. It stays whole until all its files are in place, so this can be redone."""
        replacement = current(folder)
        if replacement == folder:
            return
        self.remove(folder)
        for entry in replacement.iterdir():
            with atomic(folder / entry.name) as temporary:
                try:
                    os.link(entry, temporary)
                except OSError:
                    shutil.copyfile(entry, temporary)
        spent = replacement.with_suffix(".spent")
        shutil.rmtree(spent, ignore_errors=True)
        replacement.rename(spent)
        _sync_folder(folder)
        shutil.rmtree(spent)


class OutputFolder:
    """A folder for a command's result. With `force`, the old result stays until the new one is whole.

    Only what `contents` lists is ever removed. Write into `path`. After the block `path` is where the result lies:
    the folder itself, unless a replacement was cut short and so was left in its sub-folder `unfinished`.
    With `resume`, `path` is that unfinished replacement if there is one, and otherwise the folder as it is.
    """

    def __init__(self, folder: PathLike, contents: Contents, force: bool, resume: bool = False) -> None:
        self._folder, self._contents, self._force, self._resume = Path(folder), contents, force, resume
        self._unfinished = self._folder / UNFINISHED
        if self._folder.exists() and not self._folder.is_dir():
            raise LatentpilotError(f"{folder} is a file. Give a folder name.")
        self._choose_path()

    def _choose_path(self) -> None:
        folder, marker = self._folder, self._contents.marker
        occupied = any(not entry.name.startswith(".") for entry in current(folder).glob("*"))
        if occupied and not any(current(folder).glob(marker)):
            raise LatentpilotError(f"{folder} already exists and holds other files. Choose a new or empty folder.")
        if occupied and not (self._force or self._resume):
            raise LatentpilotError(f"{folder} already exists. Choose another name, or replace it with --force.")
        replacing = any(self._unfinished.glob(marker)) if self._resume else occupied
        self.path = self._unfinished if replacing else folder

    def __enter__(self) -> "OutputFolder":
        self._made = not self._folder.exists()
        make_folder(self._folder)
        with ExitStack() as stack:
            stack.enter_context(locked(self._folder))
            # Another command may have written here since the first look.
            self._choose_path()
            self._contents.settle(self._folder)
            if self.path == self._unfinished:
                make_folder(self.path)
                _sweep(self.path, "*")
                if not self._resume:
                    self._contents.remove(self.path)
            self._locks = stack.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._locks:
            empty = not any(self.path.glob(self._contents.result))
            if empty:
                self._contents.remove(self.path)
            elif self.path == self._unfinished and error is None and not stop_requested():
                self.path.rename(self._folder / _REPLACEMENT)
                _sync_folder(self._folder)
                self._contents.settle(self._folder)
                self.path = self._folder
        if empty and (self._made or self.path == self._unfinished):
            with suppress(OSError):
                self.path.rmdir()
