"""A result's folder: which of its files are ours, and how it is started, resumed or replaced."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..errors import LatentpilotError
from .budget import stop_requested
from .files import (
    RECORD,
    PathLike,
    atomic,
    being_written,
    claim,
    ends,
    fingerprint,
    make_folder,
    not_ours,
    read_record,
    remove_stale,
    sync_folder,
    write_text,
)
from .locks import in_use, locked

# Inside a folder: a new result that is being made, and a whole one that is taking the old one's place.
UNFINISHED = "unfinished"
_REPLACEMENT = ".replacement"


def current(folder: Path) -> Path:
    """Where a folder's result is read from. It is the folder itself, unless a crash cut a replacement short."""
    return folder / _REPLACEMENT if (folder / _REPLACEMENT).is_dir() else folder


def marked(marks: Mapping[str, bytes]) -> Callable[[Path], bool]:
    """Recognises files by the bytes that each glob of names holds. None counts without the first, their header."""

    def holds(path: Path) -> bool:
        mark = next((mark for name, mark in marks.items() if fnmatchcase(path.name, name)), None)
        # A log is empty until its first row.
        return bool(mark and path.is_file() and (mark in ends(path) if path.stat().st_size else path.suffix == ".csv"))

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
        record = {name: sealed for name, _, sealed in (line.partition(" ") for line in read_record(folder))}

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
            sync_folder(folder)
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
            remove_stale(self.path, "*")
            if not self._resume:
                self._contents.remove(self.path)
            self._contents.note(self.path, sealed=False)
            if self._contents.recorded:
                being_written.add(self.path.resolve())
            self._locks = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None = None, *__: object) -> None:
        being_written.discard(self.path.resolve())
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
                    sync_folder(self._folder)
                    self._contents.settle(self._folder)
                self.path = self._folder
            else:
                # On a full disk the record stays as it is, which still lists our files.
                with suppress(OSError):
                    self._contents.note(self.path, sealed=True)
