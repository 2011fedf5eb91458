"""Writes one shard's frames. A worker process does so for each job that the import sends it."""

import pickle
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..dataset.shard_writer import Draft
from ..errors import LatentpilotError
from ..spec import FrameSpec
from ..system.resources import keep_freed_memory
from .recording import Skipped
from .uniform import Frames


class Filled(NamedTuple):
    """The cameras' measured ranges, and the moments that gave no frames, by position."""

    cameras: dict[str, FrameSpec]
    lost: dict[int, Skipped]


def fill(path: Path, cameras: Mapping[str, FrameSpec], moments: Iterable[Frames | Skipped], most: int) -> Filled:
    lost: dict[int, Skipped] = {}
    with Draft(path, cameras, most) as draft:
        for position, frames in enumerate(moments):
            if isinstance(frames, Skipped):
                lost[position] = frames
            else:
                draft.add(frames)
        return Filled(draft.finish(draft.rows), lost)


def serve() -> None:
    """Ends when the parent does, as that closes both pipes."""
    keep_freed_memory()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            path, uniform, moments = pickle.load(sys.stdin.buffer)
            try:
                reply = fill(path, uniform.cameras, map(uniform.load, moments), len(moments) + 1)
            except (LatentpilotError, OSError) as error:
                reply = error
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()
