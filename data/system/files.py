"""Writing one file so that neither a crash nor a mistaken path loses anything."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import LatentpilotError

PathLike = str | os.PathLike[str]

# What shows, near its start or its end, that latentpilot wrote a file.
ENCODER_MARK = b'"latentpilot":"{'
WRITER = "Written by latentpilot"
_MARK_REACH = 1 << 20
# A folder's list of what latentpilot wrote there: a line "NAME" while it may change, and then "NAME FINGERPRINT".
RECORD = ".latentpilot"
_TEMPORARY = "latentpilot-tmp"
# Where `atomic` keeps the record. What another command puts there, such as an export, is no part of the result.
being_written: set[Path] = set()


def as_paths(given: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    return [] if given is None else [given] if isinstance(given, str | os.PathLike) else list(given)


def ends(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_MARK_REACH)
        file.seek(max(len(start), path.stat().st_size - _MARK_REACH))
        return start + file.read()


def fingerprint(path: Path) -> str:
    """Tells a file from another of its name, survives copying, and takes no longer for a large one."""
    return f"{path.stat().st_size}-{zlib.crc32(ends(path)):08x}"


def not_ours(path: Path) -> LatentpilotError:
    return LatentpilotError(
        f"{path} already exists, and latentpilot did not write it. Move it away, or choose another name."
    )


def read_record(folder: Path) -> list[str]:
    return (folder / RECORD).read_text("utf-8", "replace").splitlines() if (folder / RECORD).exists() else []


def claim(path: Path) -> Path:
    """Enter a file in its folder's record, if it is written in place and not through `atomic`."""
    if path.name not in read_record(path.parent):
        with path.with_name(RECORD).open("a", encoding="utf-8") as record:
            # The break comes first, as a kill may have cut the last line short.
            print(f"\n{path.name}", end="", file=record, flush=True)
            os.fsync(record.fileno())
    return path


def discard(folder: Path, pattern: str) -> None:
    """Remove those of our own files whose names match, in a folder that we are writing."""
    record = read_record(folder)
    for path in [path for path in folder.glob(pattern) if path.name in record]:
        path.unlink()


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.stem}.{os.getpid()}.{_TEMPORARY}{path.suffix}")


def sync_folder(folder: Path) -> None:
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
        sync_folder(path.parent)


def commit(temporary: Path, path: Path) -> None:
    """Give a finished file its name, durably: the contents reach the disk first, then the folder's entry."""
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    make_folder(path.parent)
    # A folder, so that it also takes the temporary files that libraries put beside their target.
    scratch = temporary_name(path)
    try:
        scratch.mkdir(exist_ok=True)
        yield scratch / path.name
        if path.parent.resolve() in being_written:
            if path.exists() and path.name not in read_record(path.parent):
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


def remove_stale(folder: Path, stem: str) -> None:
    """Under a lock, whatever is half written was left by a command that died."""
    for stale in list(folder.glob(f".{stem}.[0-9]*.{_TEMPORARY}*")):
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink(missing_ok=True)


def check_file_free(path: Path, force: bool, mark: bytes = WRITER.encode()) -> None:
    """Fail now, not after the work, if the file may not or cannot be written."""
    if path.is_dir():
        raise LatentpilotError(f"{path} is a folder. Give a file name.")
    if path.exists():
        if path.stat().st_size and mark not in ends(path):
            raise not_ours(path)
        if not force:
            raise LatentpilotError(f"{path} already exists. Choose another name, or replace it with --force.")
    tempfile.TemporaryFile(dir=next(parent for parent in path.resolve().parents if parent.exists())).close()
