"""Cuts a recording into shards and gets their frames written, on as many cores as pays."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from ..system.budget import stop_requested
from ..system.resources import usable_cores
from .filling import Filled, fill
from .recording import Entry, Moment, Recording, Skipped
from .uniform import Frames, Uniform
from .workers import Workers

SHARD_ROWS = 5000
# In decoded bytes. Below the first, an import is over before processes would have started.
WORKERS_FROM = 128 << 20
_LARGEST_SHARD = 1 << 30
_SMALLEST_SHARD = 16 << 20
_READ_AHEAD = 4 << 20
_MAX_WORKERS = 8


class Drafted(NamedTuple):
    """A draft's file, and the entries that it was to hold, without their pictures."""

    path: Path
    entries: list[Entry]
    filled: Filled


Drafts = Generator[Drafted, None, None]
Report = Callable[[int], None]


def write_drafts(recording: Recording, uniform: Uniform, paths: Iterator[Path], report: Report) -> Drafts:
    """Yield the drafts in order, until the end or Ctrl-C. `report` is told of each further count of entries done."""
    cores = min(_MAX_WORKERS, usable_cores())
    sizes = _shard_sizes(recording.length, uniform.source_bytes, cores)
    if recording.portable and cores > 1 and recording.length * uniform.source_bytes >= WORKERS_FROM:
        return _in_processes(recording, uniform, paths, report, sizes, cores)
    return _in_threads(iter(recording.entries), uniform, paths, report, sizes)


def _shard_sizes(length: int, frame_bytes: int, cores: int) -> Iterator[int]:
    """Shards get smaller towards the end, so that workers finish together and the last sync is short."""
    most, fewest = min(SHARD_ROWS, max(64, _LARGEST_SHARD // frame_bytes)), max(1, _SMALLEST_SHARD // frame_bytes)
    while True:
        yield (count := min(most, max(fewest, abs(length) // (cores + 1))))
        length -= count


def _bare(entry: Entry) -> Entry:
    return entry if isinstance(entry, Skipped) else Moment(entry.episode, {}, entry.values)


def _in_processes(
    recording: Recording, uniform: Uniform, paths: Iterator[Path], report: Report, sizes: Iterator[int], cores: int
) -> Drafts:
    entries = iter(recording.entries)
    pending: deque[tuple[Path, list[Entry], Future[Filled]]] = deque()
    with Workers(cores) as workers:
        while not stop_requested():
            if len(pending) <= cores + 1 and (batch := list(itertools.islice(entries, next(sizes)))):
                path = next(paths)
                future = workers.fill(path, uniform, [each.pictures for each in batch if isinstance(each, Moment)])
                pending.append((path, list(map(_bare, batch)), future))
            elif not pending:
                break
            elif wait([pending[0][2]], 0.1).done:
                path, batch, future = pending.popleft()
                report(len(batch))
                yield Drafted(path, batch, future.result())


def _in_threads(
    entries: Iterator[Entry], uniform: Uniform, paths: Iterator[Path], report: Report, sizes: Iterator[int]
) -> Drafts:
    """One thread reads and decodes a few frames ahead, while this one compresses and writes."""
    count = min(256, max(1, _READ_AHEAD // uniform.source_bytes))

    def read() -> list[tuple[Entry, Frames | Skipped]]:
        batch = itertools.islice(entries, count)
        return [(_bare(each), uniform.load(each.pictures) if isinstance(each, Moment) else each) for each in batch]

    def ahead(reader: ThreadPoolExecutor) -> Iterator[tuple[Entry, Frames | Skipped]]:
        future = reader.submit(read)
        while batch := future.result():
            future = reader.submit(read)
            yield from batch
            report(len(batch))
            if stop_requested():
                return

    def noting(loaded: Iterator[tuple[Entry, Frames | Skipped]], seen: list[Entry]) -> Iterator[Frames | Skipped]:
        for entry, frames in loaded:
            seen.append(entry)
            if isinstance(entry, Moment):
                yield frames

    with ThreadPoolExecutor(1) as reader:
        loaded = ahead(reader)
        for first in loaded:
            path, rows, seen = next(paths), next(sizes), []
            shard = itertools.chain([first], itertools.islice(loaded, rows - 1))
            yield Drafted(path, seen, fill(path, uniform.cameras, noting(shard, seen), rows))
