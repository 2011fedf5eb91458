"""The observations behind a replay's rows, on disk, as the encoders see them."""

import os
from array import array
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from numpy.typing import NDArray
from torch import Tensor

from ...data.errors import LatentpilotError
from ...data.system.files import WRITER, claim, discard
from ..agent.store import FRAMES

_FILE_BYTES = 64 << 20


def _arrays(shrunk: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """Frames lie in memory with their channels last."""
    return {key: (part.permute(0, 2, 3, 1) if part.ndim == 4 else part).numpy() for key, part in shrunk.items()}


def compress(shrunk: Mapping[str, Tensor]) -> list[bytes]:
    """One record for each row of a batch that `PolicyInput.shrink` gave."""
    parts = zip(*_arrays(shrunk).values(), strict=True)
    return [isal_zlib.compress(b"".join(part.tobytes() for part in row), 1) for row in parts]


class FrameBuffer:
    """Holds rows `first` to `count`, in files that are only appended to, and together take at most `room` bytes.

    A file that is no longer needed stays until `remove_unused`, as the last checkpoint may still refer to it.
    """

    def __init__(self, folder: Path, room: int, count: int = 0) -> None:
        self._folder, self._file_bytes, self.count = folder, min(_FILE_BYTES, room // 8), count
        self._closed_bytes = room - self._file_bytes
        # Each part's key, dtype and shape.
        self._layout: list[tuple[str, str, list[int]]] = []
        # By each file's first row: where its records begin, and where the last one ends.
        self._offsets: dict[int, array[int]] = {}
        self._open: int | None = None
        self._unwritten: list[bytes] = []

    @property
    def first(self) -> int:
        return next(iter(self._offsets), self.count)

    def _path(self, first: int) -> Path:
        return self._folder / FRAMES.replace("*", str(first))

    def files(self) -> list[Path]:
        return list(map(self._path, self._offsets))

    def append(self, shrunk: Mapping[str, Tensor], needed_from: int) -> None:
        """Add a batch. Rows before `needed_from` may be forgotten."""
        if self._open is None or self._offsets[self._open][-1] > self._file_bytes:
            self._layout = [(key, part.dtype.str, list(part.shape[1:])) for key, part in _arrays(shrunk).items()]
            self._start_file(needed_from)
        assert self._open is not None
        records, offsets = compress(shrunk), self._offsets[self._open]
        offsets.extend(accumulate(map(len, records), initial=offsets.pop()))
        self._unwritten += records
        self.count += len(records)

    def _start_file(self, needed_from: int) -> None:
        self.flush()
        for first, offsets in list(self._offsets.items()):
            held = sum(each[-1] for each in self._offsets.values())
            if first + len(offsets) - 1 <= needed_from or held > self._closed_bytes:
                del self._offsets[first]
        start = claim(self._path(self.count)).write_bytes(WRITER.encode())
        self._open, self._offsets[self.count] = self.count, array("q", [start])

    def flush(self) -> None:
        if self._open is None or not self._unwritten:
            return
        path, data = self._path(self._open), b"".join(self._unwritten)
        try:
            with path.open("r+b") as file:
                file.seek(self._offsets[self._open][-1] - len(data))
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise LatentpilotError(f"{path} cannot be written: {error}. Check the disk's free space.") from error
        self._unwritten = []

    def read(self, rows: NDArray[np.int64]) -> dict[str, Tensor]:
        """These rows, which must be in order, as they were given. Call `flush` first."""
        fields = np.dtype([(str(index), *field) for index, (_, *field) in enumerate(self._layout)])
        table, firsts, done = np.empty((len(rows), fields.itemsize), np.uint8), list(self._offsets), 0
        while done < len(rows):
            first = firsts[bisect_right(firsts, rows[done]) - 1]
            offsets, path = self._offsets[first], self._path(first)
            with path.open("rb") as file:
                for place in (rows[done : np.searchsorted(rows, first + len(offsets) - 1)] - first).tolist():
                    file.seek(offsets[place])
                    try:
                        table[done] = memoryview(isal_zlib.decompress(file.read(offsets[place + 1] - offsets[place])))
                    except (isal_zlib.error, ValueError) as error:  # pyright: ignore[reportGeneralTypeIssues]
                        raise LatentpilotError(f"{path} is damaged. Delete it to go on without its steps.") from error
                    done += 1
        parts = (torch.from_numpy(table.view(fields)[str(i)][:, 0].copy()) for i in range(len(self._layout)))
        keys = (key for key, *_ in self._layout)
        return {
            key: part.permute(0, 3, 1, 2) if part.ndim == 4 else part for key, part in zip(keys, parts, strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"layout": self._layout, "offsets": {first: np.array(each) for first, each in self._offsets.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Rows must be unbroken up to `count`, so a file that is gone takes those before it along."""
        self._layout, end, kept = state["layout"], self.count, {}
        for first, offsets in reversed(state["offsets"].items()):
            path = self._path(first)
            if first + len(offsets) - 1 != end or not path.is_file() or path.stat().st_size < offsets[-1]:
                break
            end, kept[first] = first, array("q", offsets.tolist())
        self._offsets = dict(reversed(kept.items()))


def remove_unused(folder: Path, frames: FrameBuffer | None) -> None:
    """Call it once a checkpoint with the state of `frames` has been written."""
    used = frames.files() if frames else []
    for path in list(folder.glob(FRAMES)):
        if path not in used:
            discard(folder, path.name)
