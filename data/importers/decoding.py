"""Decodes a recording's frames on a few threads, in order, holding only a handful at a time."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ..cores import usable_cores
from ..schema import Observation
from .pixels import resize
from .recording import Moment, Skipped

_MAX_THREADS = 4
_AHEAD = 8


@dataclass(frozen=True)
class Decoded:
    moment: Moment
    frames: Observation


def decode_in_order(
    entries: Iterable[Moment | Skipped], size: tuple[int, int] | None
) -> Generator[Decoded | Skipped, None, None]:
    pending: deque[Future[Decoded | Skipped]] = deque()
    with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores())) as threads:
        for entry in entries:
            pending.append(threads.submit(_decode, entry, size))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _decode(entry: Moment | Skipped, size: tuple[int, int] | None) -> Decoded | Skipped:
    if isinstance(entry, Skipped):
        return entry
    frames: Observation = {}
    for key, picture in entry.pictures.items():
        if (frame := picture.decode()) is None:
            return Skipped(picture.name)
        frames[key] = resize(frame, size) if size else frame
    return Decoded(entry, frames)
