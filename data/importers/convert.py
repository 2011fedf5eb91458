"""Turns a recording that a user brings into a dataset."""

import itertools
import math
import shutil
import time
import warnings
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ..dataset.shard import DATASET_FILES, MAX_SIDE, Deflater, ShardHeader
from ..dataset.shard_writer import Row, commit_draft, drafting_in, new_recording, shard_path
from ..errors import LatentpilotError
from ..system.budget import stop_gently, stop_requested
from ..system.files import OutputFolder, PathLike, temporary_name
from ..system.progress import Progress
from ..system.resources import keep_freed_memory
from .decoding import Uniform
from .drafts import Drafted, Drafts, write_drafts
from .formats import open_recording
from .recording import Entry, Moment, Notes, Recording, Skipped


@dataclass(frozen=True)
class Imported:
    """`skipped_files` names what `skipped` counts, within the source. `notes` say what else was left out or guessed."""

    dataset: Path
    frames: int
    episodes: int
    skipped: int
    seconds: float
    interrupted: bool
    skipped_files: tuple[str, ...]
    notes: tuple[str, ...] = ()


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
    start, name, done = time.monotonic(), new_recording(), _Numbering(note := Notes())
    keep_freed_memory()
    # Our own limit on a frame's size is the stricter, and has a message of its own.
    quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with OutputFolder(out, DATASET_FILES, force) as output, drafting_in(output.path), quiet:
        try:
            with open_recording(Path(source), note, done.skipped) as recording:
                if every > 1:
                    entries = _thinned(recording.entries, every)
                    recording = recording._replace(length=recording.length // every, entries=entries)
                _write(recording, output.path, name, Uniform(size), done)
        except (LatentpilotError, OSError) as error:
            # Part of a source would pass for the whole, and would stand in the way of the corrected command.
            _remove(output.path, f"shard-{name}-*")
            raise LatentpilotError(f"Cannot import {source}: {error}") from error
        finally:
            _remove(output.path, f".shard-{name}-*")
        if not done.frames:
            raise KeyboardInterrupt
    seconds, skipped, notes = time.monotonic() - start, tuple(each.name for each in done.skipped), tuple(note.said)
    return Imported(output.path, done.frames, done.episodes, len(skipped), seconds, stop_requested(), skipped, notes)


def _remove(folder: Path, pattern: str) -> None:
    for path in list(folder.glob(pattern)):
        path.unlink()


def _write(recording: Recording, folder: Path, name: str, uniform: Uniform, numbering: "_Numbering") -> None:
    entries, skipped = iter(recording.entries), numbering.skipped
    for first in entries:
        if not isinstance(frames := first if isinstance(first, Skipped) else uniform.load(first.pictures), Skipped):
            break
        skipped.append(frames)
    else:
        if not skipped:
            raise LatentpilotError("it is empty, or all of its records were deleted. Give a source that has frames.")
        raise LatentpilotError(f"none of its frames can be read, starting with {skipped[0].name}. {skipped[0].advice}")
    need = recording.length * sum(len(Deflater()(frame)) for frame in frames.values())
    if need > (free := shutil.disk_usage(folder).free):
        raise LatentpilotError(
            f"its {recording.length:,} frames need about {need / 2**20:,.0f} MiB, and {folder} has {free / 2**20:,.0f} "
            "MiB free. Free some space, or use latentpilot import with --size HxW or --every N."
        )
    for key, spec in uniform.cameras.items():
        if spec.dtype != "uint8" or spec.hwc[2] not in (1, 3) or spec.layout not in ("HWC", "HW"):
            numbering.note(f'The camera "{key}" is read as {spec}, from frames of shape {spec.shape}.')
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
            _commit(drafts, numbering, folder, name)
        if not stop_requested():
            progress.update(1.0, f"{numbering.frames:,} frames, {len(skipped):,} skipped")


def _commit(drafts: Drafts, numbering: "_Numbering", folder: Path, recording: str) -> None:
    """On a thread of its own, because waiting for the disk takes half as long as decoding."""
    numbered = ((draft.path, draft.filled.cameras, rows) for draft in drafts if (rows := numbering.rows(draft)))
    # Each draft waits for the next, whose first frames may be damaged and leave their rewards to it.
    held = (this for this, _ in itertools.pairwise(itertools.chain(numbered, [None])) if this)
    with ThreadPoolExecutor(1) as thread:
        last = thread.submit(lambda: None)
        for number, (path, cameras, rows) in enumerate(held):
            last.result()
            header = ShardHeader(recording, cameras, None)
            last = thread.submit(commit_draft, path, shard_path(folder, recording, number), header, rows)
        last.result()


def _absorb(kept: dict[str, ArrayLike], dropped: dict[str, ArrayLike]) -> None:
    """A row's reward is all that followed until the next row, so an episode's return stays the same."""
    if "reward" in dropped:
        before, more = np.asarray(kept.get("reward", math.nan), float), np.asarray(dropped["reward"], float)
        kept["reward"] = np.where(np.isnan(before), more, before + np.where(np.isnan(more), 0, more))
    if dropped.get("terminal"):
        kept["terminal"] = True


def _thinned(entries: Iterable[Entry], every: int) -> Iterator[Entry]:
    """Keep each episode's first moment and every Nth after it."""
    held: Moment | None = None
    step = 0
    for entry in entries:
        if isinstance(entry, Skipped):
            yield entry
        elif held and entry.episode == held.episode and (step := step + 1) < every:
            _absorb(held.values, entry.values)
        else:
            if held:
                yield held
            held, step = entry, 0
    if held:
        yield held


class _Numbering:
    """Turns drafts, in order, into rows. A draft's last row may still change when the next one is numbered."""

    def __init__(self, note: Notes) -> None:
        self.note = note
        self.frames = 0
        self.episodes = 0
        self.skipped: list[Skipped] = []
        self._last: Row | None = None
        self._episode: Hashable = None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def rows(self, draft: Drafted) -> list[Row]:
        rows: list[Row] = []
        for position, entry in enumerate(draft.entries):
            if lost := draft.filled.lost.get(position):
                self.skipped.append(lost)
            if isinstance(entry, Skipped):
                continue
            before = self._last if entry.episode == self._episode else None
            if lost:
                if before:
                    _absorb(before.values, entry.values)
                continue
            self.episodes += before is None
            self._episode = entry.episode
            self._last = Row(self.episodes - 1, before.step + 1 if before else 0, self._fitting(entry.values))
            rows.append(self._last)
        self.frames += len(rows)
        return rows

    def _fitting(self, values: dict[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Leave out values whose length varies, as a lidar's scans may."""
        kept: dict[str, ArrayLike] = {}
        for name, value in values.items():
            shape = np.shape(value)
            if self._shapes.setdefault(name, shape) == shape:
                kept[name] = value
            else:
                self.note(f'"{name}" changes shape. It is stored as NaN wherever it is not {self._shapes[name]}.')
        return kept
