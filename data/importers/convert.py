"""Turns a recording that a user brings into a dataset, shard by shard, on as many cores as pays."""

import itertools
import math
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ..dataset.shard import DATASET_FILES, MAX_SIDE, Deflater, ShardHeader
from ..dataset.shard_writer import Row, commit_draft, drafting_in, new_recording, shard_path
from ..envs.process import Child
from ..errors import LatentpilotError
from ..system.budget import stop_gently, stop_requested
from ..system.files import PathLike, temporary_name
from ..system.folders import OutputFolder
from ..system.progress import Progress
from ..system.resources import check_disk, keep_freed_memory, usable_cores
from .decoding import Draft, Frames, Uniform, serve, write_draft
from .formats import open_recording
from .recording import Entry, Moment, Notes, Pictures, Recording, Skipped

SHARD_ROWS = 5000
# In decoded bytes. Below the first, an import is over before processes would have started.
WORKERS_FROM = 128 << 20
_LARGEST_SHARD = 1 << 30
_SMALLEST_SHARD = 16 << 20
_READ_AHEAD = 4 << 20
_MAX_WORKERS = 8

# Each draft's file, and its most rows.
Shards = Iterator[tuple[Path, int]]
# Each draft in order, with the entries that it was to hold, until the end or Ctrl-C.
Drafts = Generator[tuple[Draft, list[Entry]], None, None]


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
    start, notes = time.monotonic(), Notes()
    keep_freed_memory()
    # Our own limit on a frame's size is the stricter, and has a message of its own.
    quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with OutputFolder(out, DATASET_FILES, force) as output, drafting_in(output.path), quiet:
        job = _Import(output.path, size, notes)
        try:
            with open_recording(Path(source), notes, job.skipped) as recording:
                job.write(recording, every)
        except (LatentpilotError, OSError) as error:
            # Part of a source would pass for the whole, and would stand in the way of the corrected command.
            _remove(output.path, f"shard-{job.name}-*")
            raise LatentpilotError(f"Cannot import {source}: {error}") from error
        finally:
            _remove(output.path, f".shard-{job.name}-*")
        if not job.frames:
            raise KeyboardInterrupt
    seconds, skipped, said = time.monotonic() - start, tuple(each.name for each in job.skipped), tuple(notes.said)
    return Imported(output.path, job.frames, job.episodes, len(skipped), seconds, stop_requested(), skipped, said)


def _remove(folder: Path, pattern: str) -> None:
    for path in list(folder.glob(pattern)):
        path.unlink()


class _Import:
    """Has a recording's frames written as drafts, and then numbers their rows and commits them, in order."""

    def __init__(self, folder: Path, size: tuple[int, int] | None, note: Notes) -> None:
        self.name = new_recording()
        self.frames = self.episodes = 0
        self.skipped: list[Skipped] = []
        self._folder, self._uniform, self._note = folder, Uniform(size), note
        self._progress, self._read, self._length = Progress("import"), 0, 0
        self._last: Row | None = None
        self._episode: Hashable = None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def write(self, recording: Recording, every: int) -> None:
        self._length, cores = recording.length // every, min(_MAX_WORKERS, usable_cores())
        entries = _thinned(recording.entries, every) if every > 1 else iter(recording.entries)
        entries = itertools.chain([self._first_readable(entries)], entries)
        for key, spec in self._uniform.cameras.items():
            if spec.dtype != "uint8" or spec.hwc[2] not in (1, 3) or spec.layout not in ("HWC", "HW"):
                self._note(f'The camera "{key}" is read as {spec}, from frames of shape {spec.shape}.')
        if recording.portable and cores > 1 and self._length * self._uniform.source_bytes >= WORKERS_FROM:
            drafts = _in_processes(entries, self._uniform, self._shards(cores), self._report, cores)
        else:
            drafts = _in_threads(entries, self._uniform, self._shards(cores), self._report)
        with self._progress, closing(drafts):
            self._commit(drafts)
            if not stop_requested():
                self._progress.update(1.0, f"{self.frames:,} frames, {len(self.skipped):,} skipped")

    def _first_readable(self, entries: Iterator[Entry]) -> Entry:
        """It settles the cameras, and tells how much room the dataset needs."""
        for entry in entries:
            if not isinstance(frames := self._uniform.load(_apart(entry)[1]), Skipped):
                need = self._length * sum(len(Deflater()(frame)) for frame in frames.values())
                advice = "Free some space, or use latentpilot import with --size HxW or --every N."
                check_disk(self._folder, need, f"a dataset of its {self._length:,} frames", advice)
                return entry
            self.skipped.append(frames)
        if not self.skipped:
            raise LatentpilotError("it is empty, or all of its records were deleted. Give a source that has frames.")
        name, advice = self.skipped[0]
        raise LatentpilotError(f"none of its frames can be read, starting with {name}. {advice}")

    def _shards(self, cores: int) -> Shards:
        """They get smaller towards the end, so that workers finish together and the last sync is short."""
        left, frame_bytes = self._length, self._uniform.source_bytes
        most, fewest = min(SHARD_ROWS, max(64, _LARGEST_SHARD // frame_bytes)), max(1, _SMALLEST_SHARD // frame_bytes)
        for number in itertools.count():
            rows = min(most, max(fewest, abs(left) // (cores + 1)))
            yield temporary_name(shard_path(self._folder, self.name, number)), rows
            left -= rows

    def _report(self, count: int) -> None:
        self._read += count
        length = max(self._length, self._read + 1)
        self._progress.update(self._read / length, f"{self._read:,} of about {length:,} frames")

    def _commit(self, drafts: Drafts) -> None:
        """On a thread of its own, because waiting for the disk takes half as long as decoding."""
        numbered = ((draft, rows) for draft, entries in drafts if (rows := self._rows(draft, entries)))
        # Each draft waits for the next, whose first frames may be damaged and leave their rewards to it.
        held = (this for this, _ in itertools.pairwise(itertools.chain(numbered, [None])) if this)
        with ThreadPoolExecutor(1) as thread:
            last = thread.submit(lambda: None)
            for number, (draft, rows) in enumerate(held):
                last.result()
                path, header = shard_path(self._folder, self.name, number), ShardHeader(self.name, draft.cameras, None)
                last = thread.submit(commit_draft, draft.path, path, header, rows)
            last.result()

    def _rows(self, draft: Draft, entries: list[Entry]) -> list[Row]:
        self.skipped += draft.lost.values()
        rows: list[Row] = []
        for position, entry in enumerate(entries):
            if isinstance(entry, Skipped):
                continue
            before = self._last if entry.episode == self._episode else None
            if position not in draft.lost:
                self.episodes += before is None
                self._episode = entry.episode
                self._last = Row(self.episodes - 1, before.step + 1 if before else 0, self._fitting(entry.values))
                rows.append(self._last)
            elif before:
                _absorb(before.values, entry.values)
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
                self._note(f'"{name}" changes shape. It is stored as NaN wherever it is not {self._shapes[name]}.')
        return kept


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


def _apart(entry: Entry) -> tuple[Entry, Pictures | Skipped]:
    """What is kept of an entry, and what `Uniform.load` takes."""
    return (entry, entry) if isinstance(entry, Skipped) else (Moment(entry.episode, {}, entry.values), entry.pictures)


def _in_threads(entries: Iterator[Entry], uniform: Uniform, shards: Shards, report: Callable[[int], None]) -> Drafts:
    """One thread reads and decodes a few frames ahead, while this one compresses and writes."""
    count = min(256, max(1, _READ_AHEAD // uniform.source_bytes))
    written: list[Entry] = []

    def read() -> list[tuple[Entry, Frames | Skipped]]:
        return [(bare, uniform.load(pictures)) for bare, pictures in map(_apart, itertools.islice(entries, count))]

    def ahead(reader: ThreadPoolExecutor) -> Iterator[Frames | Skipped]:
        future = reader.submit(read)
        while batch := future.result():
            future = reader.submit(read)
            for entry, frames in batch:
                written.append(entry)
                yield frames
            report(len(batch))
            if stop_requested():
                return

    with ThreadPoolExecutor(1) as reader:
        loaded = ahead(reader)
        for first, (path, rows) in zip(loaded, shards, strict=False):
            shard = itertools.chain([first], itertools.islice(loaded, rows - 1))
            yield write_draft(path, uniform.cameras, shard, rows), written
            written = []


def _in_processes(
    entries: Iterator[Entry], uniform: Uniform, shards: Shards, report: Callable[[int], None], cores: int
) -> Drafts:
    """Each worker decodes and writes a whole draft, while this process reads the next ones' records."""
    idle: SimpleQueue[Child] = SimpleQueue()
    pending: deque[tuple[Future[Draft], list[Entry]]] = deque()
    with ThreadPoolExecutor(cores) as threads, ExitStack() as workers:
        for _ in range(cores):
            idle.put(worker := Child(serve, uniform, grace=0))
            workers.callback(worker.kill)
        path, rows = next(shards)
        while not stop_requested():
            if len(pending) <= cores + 1 and (batch := list(itertools.islice(entries, rows))):
                bare, pictures = zip(*map(_apart, batch), strict=True)
                pending.append((threads.submit(_ask, idle, pickle.dumps((path, pictures))), list(bare)))
                path, rows = next(shards)
            elif not pending:
                break
            elif wait([pending[0][0]], 0.1).done:
                future, batch = pending.popleft()
                report(len(batch))
                yield future.result(), batch


def _ask(idle: SimpleQueue[Child], job: bytes) -> Draft:
    worker = idle.get()
    try:
        worker.pipe.send_bytes(job)
        reply = worker.pipe.recv()
    except (OSError, EOFError) as error:
        raise LatentpilotError(
            f"a decoding process ended with code {worker.join(1)}. Check that there is free memory, and try again."
        ) from error
    finally:
        idle.put(worker)
    if isinstance(reply, Exception):
        raise reply
    return reply
