"""Keeps a second command from writing, or replacing, what one is working on."""

import glob
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import LatentpilotError
from .files import RECORD, make_folder, remove_stale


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
        remove_stale(*((path, "*") if inside else (path.parent, glob.escape(path.stem))))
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
