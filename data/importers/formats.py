"""Recognises what a source holds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import filter as matching
from pathlib import Path

from ..dataset.shard import SHARDS
from ..errors import LatentpilotError
from . import archive, hdf5, npz, video
from .decoding import IMAGE_ENDINGS
from .diffusion_policy import read_replay_buffers
from .image_folder import read_image_folder
from .lerobot import read_lerobot
from .recording import Listing, Notes, Recording, Skipped, has_ending, list_files, some
from .tub import read_tubs

# A reader of an indexed format returns None for what is not its own.
Reader = Callable[[Listing], Recording | None]

# These are known by an index file, and hold images, videos or HDF5 files themselves.
_INDEXED: dict[str, Reader] = {
    "DonkeyCar tubs": read_tubs,
    "LeRobot datasets": read_lerobot,
    "Minari datasets": hdf5.read_minari,
    "zarr replay buffers": read_replay_buffers,
}
# Of these the commonest is read, as the others will be previews or calibration.
_LOOSE: dict[str, tuple[tuple[str, ...], Reader]] = {
    "HDF5 files": (hdf5.ENDINGS, hdf5.read_hdf5),
    "npz files": (npz.ENDINGS, npz.read_npz),
    "videos": (video.ENDINGS, video.read_videos),
    "images": (IMAGE_ENDINGS, read_image_folder),
}
_LFS_POINTER, _LFS_POINTER_BYTES = b"version https://git-lfs", 1024


@contextmanager
def open_recording(source: Path, note: Notes, skipped: list[Skipped]) -> Iterator[Recording]:
    """The recording can be read until the block ends. By then, `skipped` holds what could not be."""
    if not source.exists():
        raise LatentpilotError("it does not exist. Check the path.")
    listing = list_files(source, note)
    with ExitStack() as stack:
        try:
            # By name, because other formats, such as npz, are zip files inside.
            if source.is_file() and has_ending(source.name, archive.ENDINGS):
                listing = list_files(stack.enter_context(archive.unpacked(source)), note)
            recording = _recognise(listing)
            # A reader that stopped halfway has files open.
            stack.callback(getattr(recording.entries, "close", lambda: None))
            yield recording
            if skipped and (pointers := _lfs_pointers(listing)):
                note(pointers)
        except LatentpilotError as error:
            if pointers := _lfs_pointers(listing):
                raise LatentpilotError(f"{pointers}\nAs it is, {error}") from error
            raise


def _lfs_pointers(listing: Listing) -> str | None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    names = []
    for path in listing.ending_in(("",)):
        with suppress(OSError):
            if 0 < path.stat().st_size < _LFS_POINTER_BYTES and path.read_bytes().startswith(_LFS_POINTER):
                names.append(listing.name(path))
    return f"Git LFS pointers stand in for {some(names)}. Fetch the files with: git lfs pull" if names else None


def _recognise(listing: Listing) -> Recording:
    for kind, endings, read in _candidates(listing):
        if (recording := read(listing)) is not None:
            if others := listing.outside(recording.paths, endings):
                listing.note(f"Reading the {kind}, and leaving out {some(others)}.")
            return recording
    if listing.how_many(archive.ENDINGS):
        raise LatentpilotError("it holds archives, and only a source itself is unpacked. Give one, or unpack them.")
    problem = "is in no known format" if any(listing.folders.values()) else "is empty"
    raise LatentpilotError(
        f"it {problem}. Give {', '.join([*_INDEXED, *_LOOSE])}, as they are or in a zip or tar archive. "
        "For a table, give the folder that holds it and its images."
    )


def _candidates(listing: Listing) -> Iterator[tuple[str, tuple[str, ...], Reader]]:
    yield from ((kind, (), read) for kind, read in _INDEXED.items())
    counts = {kind: listing.how_many(endings) for kind, (endings, _) in _LOOSE.items()}
    kind = max(counts, key=counts.__getitem__)
    if kind == "HDF5 files" and any(matching(files, SHARDS) for files in listing.folders.values()):
        raise LatentpilotError("it holds a latentpilot dataset, which needs no import. Give that dataset's folder.")
    if counts[kind]:
        yield kind, *_LOOSE[kind]
