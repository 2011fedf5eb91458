"""Streams frames into a dataset folder, one atomically committed shard at a time."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..envs.actions import ActionMap
from ..envs.recipe import Recipe
from ..errors import LatentpilotError
from ..schema import Schema
from ..spec import FrameSpec
from ..system.files import PathLike, temporary_name
from .shard import ShardHeader
from .shard_writer import Row, ShardWriter, commit_draft, drafting_in, new_recording, shard_path

SHARD_FRAMES = 10_000
SHARD_SECONDS = 20.0


class DatasetWriter:
    """Adds frames to a folder, which other writers may share. Use it in a `with` block.

    Episodes may be interleaved: number them as you like, and add each one's frames in order.
    """

    def __init__(
        self,
        folder: PathLike,
        cameras: Mapping[str, FrameSpec],
        recipe: Recipe | None = None,
        schema: Schema | None = None,
        actions: ActionMap | None = None,
    ) -> None:
        self.folder = Path(folder)
        self.frames = 0
        self._cameras = dict(cameras)
        self._source = recipe, schema, actions
        self._recording = new_recording()
        self._shards = 0
        self._lengths: dict[int, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._draft: ShardWriter | None = None
        self._rows: list[Row] = []
        self._opened = 0.0
        self._cleanup = ExitStack()

    @property
    def episodes(self) -> int:
        return len(self._lengths)

    def add(self, episode: int, frames: Mapping[str, Any], values: Mapping[str, ArrayLike] = {}) -> None:
        """Add one frame per camera, in its source's layout. A uint8 one may be what `Deflater` made of it.

        `values` may hold "action" (taken at this frame), "reward" (that followed), "terminal" and "sensors/NAME".
        What a row lacks is stored as NaN.
        """
        checked = {
            key: frame if isinstance(frame := frames[key], bytes) else spec.channels_last(frame[None])[0]
            for key, spec in self._cameras.items()
        }
        arrays: dict[str, Any] = {name: np.array(value) for name, value in values.items()}
        for name, array in arrays.items():
            if (shape := array.shape) != self._shapes.setdefault(name, shape):
                raise LatentpilotError(
                    f'"{name}" changed its shape from {self._shapes[name]} to {shape} between frames.'
                )
        draft = self._draft or self._open()
        try:
            draft.add(checked)
        except LatentpilotError:
            self._draft = None
            self._cleanup.close()
            raise
        step = self._lengths.get(episode, 0)
        self._rows.append(Row(episode, step, arrays))
        self._lengths[episode] = step + 1
        self.frames += 1
        if len(self._rows) >= SHARD_FRAMES or time.monotonic() - self._opened > SHARD_SECONDS:
            self.flush()

    def _open(self) -> ShardWriter:
        self._shards += 1
        with ExitStack() as stack:
            stack.enter_context(drafting_in(self.folder))
            stack.callback(temporary_name(self._path).unlink, missing_ok=True)
            self._draft = stack.enter_context(ShardWriter(temporary_name(self._path), self._cameras, SHARD_FRAMES))
            self._cleanup = stack.pop_all()
        self._rows, self._opened = [], time.monotonic()
        return self._draft

    @property
    def _path(self) -> Path:
        return shard_path(self.folder, self._recording, self._shards - 1)

    def flush(self) -> None:
        """Commit the open shard."""
        draft, self._draft = self._draft, None
        with self._cleanup:
            if draft is not None and self._rows:
                header = ShardHeader(self._recording, draft.finish(len(self._rows)), *self._source)
                commit_draft(temporary_name(self._path), self._path, header, self._rows)

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()
