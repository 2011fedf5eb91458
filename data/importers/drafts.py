"""Cuts a recording into shards and gets their frames written, on as many cores as pays."""

import itertools
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, NamedTuple, cast

from ..errors import LatentpilotError
from ..system.budget import stop_requested
from ..system.resources import usable_cores
from .decoding import Filled, Frames, Uniform, fill, serve
from .recording import Entry, Moment, Pictures, Recording, Skipped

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


def _apart(entry: Entry) -> tuple[Entry, Pictures | Skipped]:
    """What is kept of an entry, and what `Uniform.load` takes."""
    return (entry, entry) if isinstance(entry, Skipped) else (Moment(entry.episode, {}, entry.values), entry.pictures)


def _in_processes(
    recording: Recording, uniform: Uniform, paths: Iterator[Path], report: Report, sizes: Iterator[int], cores: int
) -> Drafts:
    entries = iter(recording.entries)
    pending: deque[tuple[Path, list[Entry], Future[Filled]]] = deque()
    with closing(_Workers(cores)) as workers:
        while not stop_requested():
            if len(pending) <= cores + 1 and (batch := list(itertools.islice(entries, next(sizes)))):
                path, (bare, pictures) = next(paths), zip(*map(_apart, batch), strict=True)
                pending.append((path, list(bare), workers.fill(path, uniform, pictures)))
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
        return [(bare, uniform.load(pictures)) for bare, pictures in map(_apart, itertools.islice(entries, count))]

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
            yield frames

    with ThreadPoolExecutor(1) as reader:
        loaded = ahead(reader)
        for first in loaded:
            path, rows, seen = next(paths), next(sizes), []
            shard = itertools.chain([first], itertools.islice(loaded, rows - 1))
            yield Drafted(path, seen, fill(path, uniform.cameras, noting(shard, seen), rows))


class _Workers:
    """Plain child processes: they rerun no script or notebook, use no shared memory, and never see Ctrl-C."""

    def __init__(self, count: int) -> None:
        command = [sys.executable, "-P", "-W", "ignore", "-c", f"from {serve.__module__} import serve; serve()"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._processes = [
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=env,
                process_group=0 if os.name == "posix" else None,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            for _ in range(count)
        ]
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(count)

    def fill(self, path: Path, uniform: Uniform, moments: tuple[Pictures | Skipped, ...]) -> Future[Filled]:
        return self._threads.submit(self._ask, pickle.dumps((path, uniform, moments)))

    def _ask(self, job: bytes) -> Filled:
        process = self._idle.get()
        try:
            jobs, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            jobs.write(job)
            jobs.flush()
            reply = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            process.kill()
            raise LatentpilotError(
                f"a decoding process ended with code {process.wait()}. Check that there is free memory, and try again."
            ) from error
        finally:
            self._idle.put(process)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError):
                process.__exit__(None, None, None)
            process.wait()
