"""Recognises what a source holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import filter as matching
from pathlib import Path

from ..dataset.shard import SHARDS
from ..errors import LatentpilotError
from ..system.progress import say
from . import archive, npz, pixels, robomimic, video
from .image_folder import read_image_folder
from .lerobot import read_lerobot
from .listing import Listing, list_files
from .minari import read_minari
from .recording import Recording
from .tub import read_tubs

# A reader returns None for what is not its own.
Reader = Callable[[Listing], Recording | None]

# These are known by an index file, and hold images, videos or HDF5 files themselves.
_INDEXED: dict[str, Reader] = {"DonkeyCar tubs": read_tubs, "LeRobot": read_lerobot, "Minari": read_minari}
# Of these the commonest is read, as the others will be previews or calibration.
_LOOSE: dict[str, tuple[tuple[str, ...], Reader]] = {
    "robomimic files": (robomimic.ENDINGS, robomimic.read_robomimic),
    "npz files": (npz.ENDINGS, npz.read_npz),
    "videos": (video.ENDINGS, video.read_videos),
    "images": (pixels.ENDINGS, read_image_folder),
}


@contextmanager
def open_recording(source: Path) -> Iterator[Recording]:
    """The recording can be read until the block ends."""
    if not source.exists():
        raise LatentpilotError("it does not exist. Check the path.")
    with archive.unpacked(source) if archive.is_archive(source) else nullcontext(source) as path:
        recording = _recognise(list_files(path))
        try:
            yield recording
        finally:
            # A reader that stopped halfway has files open.
            getattr(recording.entries, "close", lambda: None)()


def _recognise(listing: Listing) -> Recording:
    for read in _INDEXED.values():
        if (recording := read(listing)) is not None:
            return recording
    counts = {kind: listing.how_many(endings) for kind, (endings, _) in _LOOSE.items()}
    kind = max(counts, key=counts.__getitem__)
    if kind == "robomimic files" and any(matching(files, SHARDS) for files in listing.folders.values()):
        raise LatentpilotError("it holds a latentpilot dataset, which needs no import. Give that dataset's folder.")
    counts["archives"] = listing.how_many(archive.ENDINGS)
    if (recording := _LOOSE[kind][1](listing)) is not None:
        if others := [f"{other}: {count:,}" for other, count in counts.items() if count and other != kind]:
            say(f"Reading the {kind}, and leaving out {', '.join(others)}. Give those by themselves to import them.")
        return recording
    if counts["archives"]:
        raise LatentpilotError("it holds archives, and only a source itself is unpacked. Give one, or unpack them.")
    problem = "is in no known format" if any(listing.folders.values()) else "is empty"
    raise LatentpilotError(
        f"it {problem}. Give {', '.join([*_INDEXED, *_LOOSE])}, as they are or in a zip or tar archive."
    )
