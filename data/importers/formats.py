"""Recognises what a source holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..errors import LatentpilotError
from .archive import is_archive, unpacked
from .image_folder import read_image_folder
from .listing import Listing, list_files
from .recording import Recording
from .tub2 import read_tubs

# A reader returns None for what is not its own. Image folders come last, because other formats hold images too.
FORMATS: dict[str, Callable[[Listing], Recording | None]] = {
    "a DonkeyCar tub 2": read_tubs,
    "a folder of images": read_image_folder,
}


@contextmanager
def open_recording(source: Path) -> Iterator[Recording]:
    """The recording can be read until the block ends."""
    if not source.exists():
        raise LatentpilotError("it does not exist. Check the path.")
    with unpacked(source) if is_archive(source) else nullcontext(source) as path:
        yield _recognise(list_files(path) if path.is_dir() else Listing(path.parent, {}))


def _recognise(listing: Listing) -> Recording:
    for read in FORMATS.values():
        if (recording := read(listing)) is not None:
            return recording
    empty = listing.folders and not any(listing.folders.values())
    problem = "is empty" if empty else "is in no known format"
    raise LatentpilotError(f"it {problem}. Give {' or '.join(FORMATS)}, as it is or in a zip or tar archive.")
