"""Writing results so that a crash, a second command or a mistaken path loses nothing."""

import glob
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..errors import LatentpilotError
from .budget import stop_requested

PathLike = str | os.PathLike[str]

# What shows, near its start or its end, that latentpilot wrote a file.
ENCODER_MARK = b'"latentpilot":"{'
WRITER = "Written by latentpilot"
_MARK_REACH = 1 << 20
# A folder's list of what latentpilot wrote there: a line "NAME" while it may change, and then "NAME FINGERPRINT".
RECORD = ".latentpilot"
_TEMPORARY = "latentpilot-tmp"
# Inside a folder: a new result that is being made, and a whole one that is taking the old one's place.
UNFINISHED = "unfinished"
_REPLACEMENT = ".replacement"

# Where `atomic` keeps the record. What another command puts there, such as an export, is no part of the result.
_recording: set[Path] = set()


def as_paths(given: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    return [] if given is None else [given] if isinstance(given, str | os.PathLike) else list(given)


def _ends(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_MARK_REACH)
        file.seek(max(len(start), path.stat().st_size - _MARK_REACH))
        return start + file.read()


def fingerprint(path: Path) -> str:
    """Tells a file from another of its name, survives copying, and takes no longer for a large one."""
    return f"{path.stat().st_size}-{zlib.crc32(_ends(path)):08x}"


def not_ours(path: Path) -> LatentpilotError:
    return LatentpilotError(
        f"{path} already exists, and latentpilot did not write it. Move it away, or choose another name."
    )


def _record(folder: Path) -> list[str]:
    return (folder / RECORD).read_text("utf-8", "replace").splitlines() if (folder / RECORD).exists() else []


def claim(path: Path) -> Path:
    """Enter a file in its folder's record, if it is written in place and not through `atomic`."""
    if path.name not in _record(path.parent):
        with path.with_name(RECORD).open("a", encoding="utf-8") as record:
            # The break comes first, as a kill may have cut the last line short.
            print(f"\n{path.name}", end="", file=record, flush=True)
            os.fsync(record.fileno())
    return path


def discard(folder: Path, pattern: str) -> None:
    """Remove those of our own files whose names match, in a folder that we are writing."""
    record = _record(folder)
    for path in [path for path in folder.glob(pattern) if path.name in record]:
        path.unlink()


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.stem}.{os.getpid()}.{_TEMPORARY}{path.suffix}")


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
    # A folder, so that it also takes the temporary files that libraries put beside their target.
    scratch = temporary_name(path)
    try:
        scratch.mkdir(exist_ok=True)
        yield scratch / path.name
        if path.parent.resolve() in _recording:
            if path.exists() and path.name not in _record(path.parent):
                raise not_ours(path)
            claim(path)
        commit(scratch / path.name, path)
    except OSError as error:
        if error.filename is None or _TEMPORARY in str(error.filename):
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, "utf-8")


def copy_file(source: Path, path: Path) -> None:
    with atomic(path) as temporary:
        shutil.copyfile(source, temporary)


def _sweep(folder: Path, stem: str) -> None:
    """Under a lock, whatever is half written was left by a command that died."""
    for stale in list(folder.glob(f".{stem}.[0-9]*.{_TEMPORARY}*")):
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, folder: bool = False) -> Iterator[None]:
    """Be the only command that writes this file or folder. The system frees the lock however the process ends.

    A `folder` is made if it is missing, and is not left behind if nothing was written.
    """
    # It imports asyncio, which commands that only read should not wait for.
    import filelock

    if folder and path.is_file():
        raise LatentpilotError(f"{path} is a file. Give a folder name.")
    path, made = path.resolve(), folder and not path.exists()
    make_folder(path if folder else path.parent)
    inside = path.is_dir()
    lock = filelock.FileLock(path / f"{RECORD}.lock" if inside else path.with_name(f".{path.name}{RECORD}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise LatentpilotError(f"Another command is writing {path}. Wait for it, or choose another name.") from None
    try:
        _sweep(*((path, "*") if inside else (path.parent, glob.escape(path.stem))))
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
        if made:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def in_use(*folders: Path, alone: bool = False) -> Iterator[bool]:
    """Keep other commands from replacing these folders. `alone` refuses those that another command is using.

    It yields False where there are no locks, as on some network drives.
    """
    with ExitStack() as stack:
        held = True
        # Windows itself refuses to remove a file that is open.
        if sys.platform != "win32":
            import fcntl

            for folder in folders:
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
                except BlockingIOError:
                    raise LatentpilotError(
                        f"Another command is using {folder}. Wait for it, or choose another name."
                    ) from None
                except OSError:
                    held = False
        yield held


def check_file_free(path: Path, force: bool, mark: bytes = WRITER.encode()) -> None:
    """Fail now, not after the work, if the file may not or cannot be written."""
    if path.is_dir():
        raise LatentpilotError(f"{path} is a folder. Give a file name.")
    if path.exists():
        if path.stat().st_size and mark not in _ends(path):
            raise not_ours(path)
        if not force:
            raise LatentpilotError(f"{path} already exists. Choose another name, or replace it with --force.")
    tempfile.TemporaryFile(dir=next(parent for parent in path.resolve().parents if parent.exists())).close()


def current(folder: Path) -> Path:
    """Where a folder's result is read from. It is the folder itself, unless a crash cut a replacement short."""
    return folder / _REPLACEMENT if (folder / _REPLACEMENT).is_dir() else folder


def marked(marks: Mapping[str, bytes]) -> Callable[[Path], bool]:
    """Recognises files by the bytes that each glob of names holds. None counts without the first, their header."""

    def holds(path: Path) -> bool:
        mark = next((mark for name, mark in marks.items() if fnmatchcase(path.name, name)), None)
        # A log is empty until its first row.
        return bool(mark and path.is_file() and (mark in _ends(path) if path.stat().st_size else path.suffix == ".csv"))

    return lambda path: holds(path) and holds(path.with_name(next(iter(marks))))


class Contents(NamedTuple):
    """What latentpilot writes into a kind of folder."""

    # Globs: of the files that make the folder worth keeping, and of the other names that must be free for us.
    results: tuple[str, ...]
    others: tuple[str, ...]
    # Tells our files by their content, where a folder has no record.
    recognise: Callable[[Path], bool]
    recorded: bool = True

    def ours(self, folder: Path) -> list[Path]:
        files = [path for path in folder.glob("[!.]*") if path.is_file()]
        if not (self.recorded and (folder / RECORD).exists()):
            return list(filter(self.recognise, files))
        record = {name: sealed for name, _, sealed in (line.partition(" ") for line in _record(folder))}

        def unchanged(path: Path) -> bool:
            # One with a header of ours stays ours when it is edited, as by adding a drift score to an encoder.
            edited = path.suffix in (".json", ".safetensors") and self.recognise(path)
            return not record[path.name] or edited or record[path.name] == fingerprint(path)

        return [path for path in files if path.name in record and unchanged(path)]

    def check(self, folder: Path) -> list[Path]:
        """Our files, if nobody else's is in their way."""
        taken = [path for pattern in (*self.results, *self.others) for path in folder.glob(pattern)]
        ours = self.ours(folder)
        if foreign := set(taken) - set(ours):
            raise not_ours(min(foreign))
        return ours

    def note(self, folder: Path, sealed: bool) -> None:
        """Write the record afresh. Once it is `sealed`, a file that takes the place of one of ours is not ours."""
        if self.recorded:
            lines = [f"{path.name} {fingerprint(path)}" if sealed else path.name for path in self.ours(folder)]
            write_text(folder / RECORD, "\n".join(sorted(lines)))

    def remove(self, folder: Path) -> None:
        for path in self.ours(folder):
            path.unlink()
        (folder / RECORD).unlink(missing_ok=True)

    def settle(self, folder: Path) -> None:
        """Finish a replacement. It stays whole until all its files are in place, so this can be redone."""
        replacement, spent = current(folder), folder / f"{_REPLACEMENT}.spent"
        if replacement != folder:
            self.note(folder, sealed=False)
            for path in self.check(folder):
                path.unlink()
            for entry in self.ours(replacement):
                with atomic(claim(folder / entry.name) if self.recorded else folder / entry.name) as temporary:
                    try:
                        os.link(entry, temporary)
                    except OSError:
                        shutil.copyfile(entry, temporary)
            self.note(folder, sealed=True)
            replacement.rename(spent)
            _sync_folder(folder)
        if spent.exists():
            self.remove(spent)
            # Whatever else was put there goes back to where its owner left it.
            spent.rename(folder / UNFINISHED) if any(spent.iterdir()) else spent.rmdir()


class OutputFolder:
    """Decides whether a result's folder is started, resumed, replaced or refused. Only entering it writes anything.

    With `force`, the old result stays until the new one is whole. Write into `path`. After the block `path` is where
    the result lies: the folder itself, unless a replacement was cut short and so was left in `unfinished` inside it.
    With `resume`, `path` is that unfinished replacement if there is one, and otherwise the folder as it is.
    """

    def __init__(self, folder: PathLike, contents: Contents, force: bool, resume: bool = False) -> None:
        self._folder, self._contents, self._force, self._resume = Path(folder), contents, force, resume
        self._unfinished = self._folder / UNFINISHED
        self._decide()

    def _decide(self) -> None:
        folder, contents = self._folder, self._contents
        ours = contents.check(current(folder))
        begun = contents.ours(self._unfinished)
        if not (ours or begun) and any(current(folder).glob("[!.]*")):
            raise LatentpilotError(f"{folder} already exists and holds other files. Choose a new or empty folder.")
        if (ours or begun) and not (self._force or self._resume):
            raise LatentpilotError(f"{folder} already exists. Choose another name, or replace it with --force.")
        self.path = self._unfinished if begun or (ours and not self._resume) else folder
        if self.path.is_file():
            raise LatentpilotError(f"{self.path} is a file, where a folder is needed. Choose another name.")
        if self.path != folder:
            contents.check(self.path)
            with in_use(folder, alone=True):
                pass

    def __enter__(self) -> "OutputFolder":
        with ExitStack() as stack:
            stack.enter_context(locked(self._folder, folder=True))
            self._contents.settle(self._folder)
            # Another command may have written here since the first look.
            self._decide()
            make_folder(self.path)
            _sweep(self.path, "*")
            if not self._resume:
                self._contents.remove(self.path)
            self._contents.note(self.path, sealed=False)
            if self._contents.recorded:
                _recording.add(self.path.resolve())
            self._locks = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None = None, *__: object) -> None:
        _recording.discard(self.path.resolve())
        if isinstance(error, OSError) and error.filename is None:
            # A write to a file that is already open, such as a log, names nothing.
            error.filename = str(self.path)
        with self._locks:
            if not any(any(self.path.glob(pattern)) for pattern in self._contents.results):
                self._contents.remove(self.path)
                if self.path == self._unfinished and not any(self.path.iterdir()):
                    self.path.rmdir()
            elif self.path == self._unfinished and error is None and not stop_requested():
                self._contents.check(self._folder)
                with in_use(self._folder, alone=True):
                    self.path.rename(self._folder / _REPLACEMENT)
                    _sync_folder(self._folder)
                    self._contents.settle(self._folder)
                self.path = self._folder
            else:
                # On a full disk the record stays as it is, which still lists our files.
                with suppress(OSError):
                    self._contents.note(self.path, sealed=True)
