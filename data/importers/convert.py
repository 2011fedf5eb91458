"""Turns a recording that a user brings into a dataset."""

import itertools
import shutil
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..dataset.shard import DATASET_FILES, MAX_SIDE, SHARDS, UNFINISHED, Deflater, ShardHeader
from ..dataset.shard_writer import Row, commit_draft, drafting_in, new_recording, shard_path
from ..errors import LatentpilotError
from ..system.budget import stop_gently, stop_requested
from ..system.files import OutputFolder, PathLike, temporary_name
from ..system.progress import Progress
from ..system.resources import keep_freed_memory
from .drafts import Drafted, Drafts, write_drafts
from .formats import open_recording
from .recording import Entry, Moment, Recording, Skipped
from .rows import Numbering, thinned
from .uniform import Uniform, decode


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
    """Import a recording in any format of docs/importing.md, as it is or in a zip or tar archive.

    `size` resizes all frames to (height, width). `every` keeps each episode's first frame and every Nth after it.
    """
    if every < 1:
        raise LatentpilotError(f"--every must be 1 or more, not {every}.")
    if size is not None and not all(1 <= side <= MAX_SIDE for side in size):
        raise LatentpilotError(f"Each side of --size must be from 1 to {MAX_SIDE}, not {size[0]}x{size[1]}.")
    start = time.monotonic()
    keep_freed_memory()
    # Our own limit on a frame's size is the stricter, and has a message of its own.
    quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with OutputFolder(out, DATASET_FILES, force) as output, drafting_in(output.path), quiet:
        try:
            with open_recording(Path(source)) as recording:
                if every > 1:
                    length, entries = recording.length // every, thinned(recording.entries, every)
                    recording = Recording(length, entries, recording.portable)
                done = _write(recording, output.path, size)
        except (LatentpilotError, OSError) as error:
            # Part of a source would pass for the whole, and would stand in the way of the corrected command.
            _remove(output.path, SHARDS)
            raise LatentpilotError(f"Cannot import {source}: {error}") from error
        finally:
            _remove(output.path, UNFINISHED)
        if not done.frames:
            raise KeyboardInterrupt
    seconds, skipped = time.monotonic() - start, tuple(done.skipped)
    return Imported(output.path, done.frames, done.episodes, len(skipped), seconds, stop_requested(), skipped)


def _remove(folder: Path, pattern: str) -> None:
    for path in list(folder.glob(pattern)):
        path.unlink()


def _write(recording: Recording, folder: Path, size: tuple[int, int] | None) -> Numbering:
    numbering, entries, name = Numbering(), iter(recording.entries), new_recording()
    first, uniform = _first_readable(entries, size, numbering.skipped)
    _check_room(folder, uniform, first, recording.length)
    paths = (temporary_name(shard_path(folder, name, number)) for number in itertools.count())
    rest = recording._replace(entries=itertools.chain([first], entries))
    with Progress("import") as progress:
        read = 0

        def report(count: int) -> None:
            nonlocal read
            read += count
            length = max(recording.length, read + 1)
            progress.update(read / length, f"{read:,} of about {length:,} frames")

        with closing(write_drafts(rest, uniform, paths, report)) as drafts:
            _commit(_numbered(drafts, numbering), folder, name)
        if not stop_requested():
            progress.update(1.0, f"{numbering.frames:,} frames, {len(numbering.skipped):,} skipped")
    return numbering


def _first_readable(
    entries: Iterator[Entry], size: tuple[int, int] | None, skipped: list[str]
) -> tuple[Moment, Uniform]:
    for entry in entries:
        if isinstance(entry, Skipped):
            skipped.append(entry.name)
        elif isinstance(frames := decode(entry.pictures), Skipped):
            skipped.append(frames.name)
        else:
            return entry, Uniform(entry.pictures, frames, size)
    if skipped:
        raise LatentpilotError(f"none of its frames can be read, starting with {skipped[0]}. Copy it again.")
    raise LatentpilotError("it is empty, or all of its records were deleted. Give a source that has frames.")


def _check_room(folder: Path, uniform: Uniform, first: Moment, length: int) -> None:
    frames = uniform.load(first.pictures)
    need = 0 if isinstance(frames, Skipped) else length * sum(len(Deflater()(frame)) for frame in frames.values())
    if need > (free := shutil.disk_usage(folder).free):
        raise LatentpilotError(
            f"its {length:,} frames need about {need / 2**20:,.0f} MiB, and {folder} has {free / 2**20:,.0f} MiB free. "
            "Free some space, or use latentpilot import with --size HxW or --every N."
        )


def _numbered(drafts: Drafts, numbering: Numbering) -> Iterator[tuple[Drafted, list[Row]]]:
    """Each draft waits for the next, whose first frames may be damaged and leave their rewards to it."""
    held: list[tuple[Drafted, list[Row]]] = []
    for draft in drafts:
        if rows := numbering.rows(draft):
            yield from held
            held = [(draft._replace(entries=[]), rows)]
    yield from held


def _commit(drafts: Iterator[tuple[Drafted, list[Row]]], folder: Path, recording: str) -> None:
    """On a thread of its own, because waiting for the disk takes half as long as decoding."""
    with ThreadPoolExecutor(1) as thread:
        last: Future[None] | None = None
        for number, (draft, rows) in enumerate(drafts):
            if last:
                last.result()
            header = ShardHeader(recording, draft.filled.cameras, None)
            last = thread.submit(commit_draft, draft.path, shard_path(folder, recording, number), header, rows)
        if last:
            last.result()
