"""Numbers the frames that are kept, and hands them the rewards and ends of those that are not."""

import math
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from ..dataset.shard_writer import Row
from ..system.progress import say
from .drafts import Drafted
from .recording import Entry, Moment, Skipped


def _absorb(kept: dict[str, ArrayLike], dropped: dict[str, ArrayLike]) -> None:
    """A row's reward is all that followed until the next row, so an episode's return stays the same."""
    if "reward" in dropped:
        before, more = np.asarray(kept.get("reward", math.nan), float), np.asarray(dropped["reward"], float)
        kept["reward"] = np.where(np.isnan(before), more, before + np.where(np.isnan(more), 0, more))
    if dropped.get("terminal"):
        kept["terminal"] = True


def thinned(entries: Iterable[Entry], every: int) -> Iterator[Entry]:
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


class Numbering:
    """Turns drafts, in order, into rows. A draft's last row may still change when the next one is numbered."""

    def __init__(self) -> None:
        self.frames = 0
        self.episodes = 0
        self.skipped: list[str] = []
        self._last: Row | None = None
        self._episode: Hashable = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._ragged: set[str] = set()

    def rows(self, draft: Drafted) -> list[Row]:
        rows: list[Row] = []
        position = -1
        for entry in draft.entries:
            if isinstance(entry, Skipped):
                self.skipped.append(entry.name)
                continue
            position += 1
            before = self._last if entry.episode == self._episode else None
            if position in draft.filled.lost:
                self.skipped.append(draft.filled.lost[position].name)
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
            elif name not in self._ragged:
                self._ragged.add(name)
                say(f'"{name}" changes shape. It is stored as NaN wherever it is not {self._shapes[name]}.')
        return kept
