"""Unpacks a zip or tar archive into a temporary folder, and nowhere else."""

import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from ..errors import LatentpilotError
from ..system.budget import stop_requested
from .recording import MAX_DEPTH

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_FILES = 2_000_000

# zipfile raises RuntimeError for a password or an unknown compression method.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)

# Each file's name, its size and its contents, which stay open until the next one is asked for.
Members = Generator[tuple[str, int, IO[bytes]], None, None]


@contextmanager
def unpacked(archive: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="latentpilot-") as folder:
        members = _zip_members if archive.name.lower().endswith(".zip") else _tar_members
        try:
            with closing(members(archive)) as files:
                _extract(files, Path(folder), archive)
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0].rstrip(":")
            raise LatentpilotError(f"it cannot be unpacked ({cause}). Copy it again, or unpack it yourself.") from error
        yield Path(folder)


def _zip_members(path: Path) -> Members:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        # A zip lists its contents, so it is refused before anything is written.
        _check_expansion(path, sum(member.file_size for member in members), len(members))
        for member in members:
            if not member.filename.endswith(("/", "\\")):
                with archive.open(member) as contents:
                    yield member.filename, member.file_size, contents


def _tar_members(path: Path) -> Members:
    with tarfile.open(path) as archive:
        for member in archive:
            if not member.isdir():
                # A link or a device becomes an empty file, so a frame that is lost this way is reported.
                contents = archive.extractfile(member) if member.isfile() else None
                yield member.name, member.size, contents or io.BytesIO()
        # tarfile takes a cut-off header for the end, and stops short of a compressed stream's checksum.
        if not archive.fileobj.read(1 << 20).startswith(bytes(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("its end is missing")


def _check_expansion(archive: Path, size: int, count: int) -> None:
    limit = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size)
    if size > limit or count > MAX_FILES:
        raise LatentpilotError(
            f"it unpacks to more than {limit / 2**30:.1f} GiB or {MAX_FILES:,} files. "
            "If you trust it, unpack it yourself and import the folder."
        )


def _extract(files: Members, folder: Path, archive: Path) -> None:
    free, total = shutil.disk_usage(folder).free, 0
    for count, (name, size, contents) in enumerate(files, 1):
        if stop_requested():
            raise KeyboardInterrupt
        total += size
        _check_expansion(archive, total, count)
        if total > free:
            raise LatentpilotError(f"{folder.parent} has no room to unpack it. Set TMPDIR to a folder that has.")
        path = _place(name, folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(contents, file)


def _place(name: str, folder: Path) -> Path:
    # Windows' rules are the stricter: they know drives, and both kinds of slash.
    path = PureWindowsPath(name)
    if path.anchor or any(part == ".." or PureWindowsPath(part).drive for part in path.parts):
        raise LatentpilotError(f"its file {name} would lie outside the archive. Pack it again with relative paths.")
    if len(path.parts) > MAX_DEPTH:
        raise LatentpilotError(f"its folders nest more than {MAX_DEPTH} deep. Unpack it yourself.")
    return folder.joinpath(*path.parts)
