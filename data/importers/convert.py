"""Turns a recording that a user brings into a dataset."""

import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..budget import stop_gently, stop_requested
from ..errors import LatentpilotError
from ..files import OutputFolder, PathLike
from ..progress import Progress
from ..shard import DATASET_FILES, SHARDS
from ..writer import DatasetWriter
from .decoding import Decoded, decode_in_order
from .formats import open_recording
from .recording import Moment, Recording, Skipped
from .uniform import Uniform

MAX_SIDE = 8192


@dataclass(frozen=True)
class Imported:
    """`skipped_files` names what `skipped` counts, relative to the source."""

    dataset: Path
    frames: int
    episodes: int
    skipped: int
    seconds: float
    interrupted: bool
    skipped_files: tuple[str, ...]


@stop_gently()
def import_frames(
    source: PathLike, out: PathLike, *, size: tuple[int, int] | None = None, every: int = 1, force: bool = False
) -> Imported:
    """Import an image folder or DonkeyCar tubs, as they are or in a zip or tar archive.

    `size` resizes all frames to (height, width). `every` keeps each episode's first frame and every Nth after it.
    """
    if every < 1:
        raise LatentpilotError(f"--every must be 1 or more, not {every}.")
    if size is not None and not all(1 <= side <= MAX_SIDE for side in size):
        raise LatentpilotError(f"Each side of --size must be from 1 to {MAX_SIDE}, not {size[0]}x{size[1]}.")
    start = time.monotonic()
    skipped: list[str] = []
    with OutputFolder(out, DATASET_FILES, force) as output:
        try:
            with open_recording(Path(source)) as recording, Progress("import") as progress:
                entries = _thinned(recording, every, progress)
                with closing(decode_in_order(entries, size)) as rows:
                    writer = _write(_readable(rows, skipped), output.path)
                if not stop_requested():
                    progress.update(1.0, f"{writer.frames:,} frames, {len(skipped):,} skipped")
        except (LatentpilotError, OSError) as error:
            # Part of a source would pass for the whole, and would stand in the way of the corrected command.
            for shard in list(output.path.glob(SHARDS)):
                shard.unlink()
            raise LatentpilotError(f"Cannot import {source}: {error}") from error
    seconds = time.monotonic() - start
    return Imported(output.path, writer.frames, writer.episodes, len(skipped), seconds, stop_requested(), (*skipped,))


def _thinned(recording: Recording, every: int, progress: Progress) -> Iterator[Moment | Skipped]:
    steps: Counter[Hashable] = Counter()
    for position, entry in enumerate(recording.entries):
        length = max(recording.length, position + 1)
        progress.update(position / length, f"{position:,} of {length:,} frames read")
        if isinstance(entry, Skipped):
            yield entry
            continue
        if steps[entry.episode] % every == 0:
            yield entry
        steps[entry.episode] += 1


def _readable(rows: Iterator[Decoded | Skipped], skipped: list[str]) -> Iterator[Decoded]:
    """Yield at least one row, and add the names of the unreadable ones to `skipped`."""
    found = False
    for row in rows:
        if isinstance(row, Skipped):
            skipped.append(row.name)
        else:
            found = True
            yield row
    if not found and skipped:
        raise LatentpilotError(f"none of its frames can be read, starting with {skipped[0]}. Copy it again.")
    if not found:
        raise LatentpilotError("it is empty, or all of its records were deleted. Give a source that has frames.")


def _write(rows: Iterator[Decoded], folder: Path) -> DatasetWriter:
    first = next(rows)
    uniform = Uniform(first)
    episodes: dict[Hashable, int] = {}
    with DatasetWriter(folder, uniform.cameras) as writer:
        for row in itertools.chain([first], rows):
            uniform.check_frames(row)
            episode = episodes.setdefault(row.moment.episode, len(episodes))
            writer.add(episode, row.frames, uniform.fitting(row.moment.values))
            if stop_requested():
                break
    return writer
