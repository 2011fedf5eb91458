"""LeRobot datasets of versions 2 and 3: Parquet tables with a row for each frame, beside videos."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import LatentpilotError, import_extra
from ..spec import Layout
from ..system.progress import say
from .arrays import frame_layout, held, joined, no_frames
from .listing import Listing
from .pixels import decode_image
from .recording import Entry, Moment, Picture, Recording, Skipped, lost
from .tables import as_array
from .text import UNREADABLE, lines, parse_json, read_json
from .video import Playhead

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_ROLES = {"reward": ("next.reward", "reward"), "terminal": ("next.done", "done", "is_terminal")}
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")
_BATCH_ROWS = 64


class _Feature(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...] = ()


class _Info(msgspec.Struct):
    codebase_version: str
    fps: Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, _Feature]
    data_path: str
    video_path: str | None = None
    chunks_size: Annotated[int, msgspec.Meta(gt=0)] = 1000
    total_frames: int = 0
    total_episodes: int = 0


class _Listed(msgspec.Struct):
    episode_index: int


class _Clip(msgspec.Struct):
    """Where one camera's frames of one episode begin."""

    path: Path
    name: str
    start: float


def read_lerobot(listing: Listing) -> Recording | None:
    sets = [
        _LeRobot(listing, folder.parent)
        for folder, files in listing.folders.items()
        if folder.name == "meta" and "info.json" in files and folder != listing.root
    ]
    if not sets:
        return None
    return Recording(sum(each.info.total_frames for each in sets), (entry for each in sets for entry in each.entries()))


class _LeRobot:
    def __init__(self, listing: Listing, root: Path) -> None:
        self._listing, self._root, self._prefix = listing, root, listing.prefix(root)
        self._info_name = f"{self._prefix}meta/info.json"
        self.info = read_json(root / "meta/info.json", _Info, self._info_name)
        version = self.info.codebase_version.strip().lower().removeprefix("v").partition(".")[0]
        if version not in ("2", "3"):
            raise LatentpilotError(
                f"{self._info_name} is of LeRobot {self.info.codebase_version}, and only versions 2 and 3 are read. "
                "Convert it with LeRobot's own scripts, or upgrade latentpilot."
            )
        arrow: Any = import_extra("pyarrow", "lerobot", "Reading a LeRobot dataset")
        self._parquet: Any = import_extra("pyarrow.parquet", "lerobot", "Reading a LeRobot dataset")
        self._damage = (arrow.ArrowException, OSError, KeyError, TypeError, ValueError)
        self._videos = [key for key, feature in self.info.features.items() if feature.dtype.strip().lower() == "video"]
        self._tables: dict[str, None] = {}
        self._clips: dict[int, dict[str, _Clip]] = {}
        self._list_version_2() if version == "2" else self._list_version_3()
        if (missing := self.info.total_episodes - len(self._clips)) > 0:
            say(f"{self._prefix}meta lists {missing:,} fewer episodes than {self._info_name} counts.")

    def _file(self, template: str | None, **fields: object) -> str:
        """Not `str.format`, whose templates can reach into objects."""
        file = _FIELD.sub(lambda field: str(fields.get(field[1], field[0])).zfill(int(field[2] or 0)), template or "")
        path = PureWindowsPath(file)
        if not file or "{" in file or path.anchor or ".." in path.parts:
            raise LatentpilotError(f"{self._info_name} gives {template!r} as a path within the dataset. Correct it.")
        return path.as_posix()

    def _clip(self, start: float, **fields: object) -> _Clip:
        file = self._file(self.info.video_path, **fields)
        return _Clip(self._root / file, self._prefix + file, start)

    def _list_version_2(self) -> None:
        name, indexes = f"{self._prefix}meta/episodes.jsonl", set[int]()
        if "episodes.jsonl" not in self._listing.folders[self._root / "meta"]:
            raise LatentpilotError(f"{name} is missing. Copy the whole dataset again.")
        for number, line in lines(self._root / "meta/episodes.jsonl"):
            try:
                indexes.add(msgspec.convert(parse_json(line), _Listed, strict=False).episode_index)
            except UNREADABLE as error:
                raise LatentpilotError(
                    f"{name} line {number} is not an episode in UTF-8 JSON ({error}). Copy it again."
                ) from error
        if not indexes:
            raise LatentpilotError(f"{name} lists no episodes. Copy it again.")
        for index in sorted(indexes):
            fields = {"episode_index": index, "episode_chunk": index // self.info.chunks_size}
            self._tables[self._file(self.info.data_path, **fields)] = None
            self._clips[index] = {key: self._clip(0.0, video_key=key, **fields) for key in self._videos}

    def _list_version_3(self) -> None:
        folder = self._root / "meta/episodes"
        paths = [path for path in self._listing.ending_in((".parquet",)) if path.is_relative_to(folder)]
        if not paths:
            raise LatentpilotError(f"{self._prefix}meta/episodes is missing. Copy the whole dataset again.")
        for path in paths:
            try:
                with self._parquet.ParquetFile(path) as file:
                    wanted = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
                    for row in file.read(wanted).to_pylist():
                        self._note_episode(row)
            except self._damage as error:
                raise LatentpilotError(f"{self._listing.name(path)} is damaged ({error}). Copy it again.") from error

    def _note_episode(self, row: dict[str, Any]) -> None:
        def place(of: str) -> dict[str, Any]:
            return {field: row[f"{of}/{field}"] for field in ("chunk_index", "file_index")}

        self._tables[self._file(self.info.data_path, **place("data"))] = None
        self._clips[row["episode_index"]] = {
            key: self._clip(float(row[f"videos/{key}/from_timestamp"]), video_key=key, **place(f"videos/{key}"))
            for key in self._videos
        }

    def entries(self) -> Iterator[Entry]:
        with ExitStack() as stack:
            heads = {key: stack.enter_context(closing(Playhead(self.info.fps))) for key in self._videos}
            for table in self._tables:
                name, done = self._prefix + table, 0
                try:
                    with self._parquet.ParquetFile(self._root / table, buffer_size=1 << 20, pre_buffer=False) as file:
                        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                            yield from self._moments(batch, name, done, heads)
                            done += len(batch)
                except self._damage:
                    yield Skipped(f"{name} from row {done} on" if done else name)

    def _moments(self, batch: Any, name: str, first: int, heads: dict[str, Playhead]) -> Iterator[Entry]:
        images = {
            key: batch[key].to_pylist()
            for key in batch.schema.names
            if getattr(batch[key].type, "names", None) in (["bytes", "path"], ["path", "bytes"])
        }
        others = (key for key in batch.schema.names if key not in images and key not in heads)
        arrays = {key: array for key in others if (array := as_array(batch[key])) is not None}
        layouts: dict[str, Layout] = {
            key: found for key, a in arrays.items() if (found := frame_layout(f"{name} {key}", a.shape, a.dtype))
        }
        for key, feature in self.info.features.items():
            if len(feature.shape) == 3 and key not in heads and key not in batch.schema.names:
                raise LatentpilotError(
                    f'{self._info_name} says that "{key}" is {feature.dtype!r}, not "video", but it is not in {name}. '
                    "Correct its dtype."
                )
        if not (heads or images or layouts):
            raise no_frames(name, f"Check that {self._info_name} lists a camera among its features.")
        columns = _columns({key: array for key, array in arrays.items() if key not in (*layouts, *_BOOKKEEPING)})
        episodes, times = (arrays[key].reshape(-1).tolist() for key in ("episode_index", "timestamp"))
        for row, (episode, seconds) in enumerate(zip(episodes, times, strict=True)):
            place = f"{name} row {first + row}"
            if (clips := self._clips.get(episode)) is None:
                yield Skipped(place)
                continue
            pictures = {
                key: heads[key].picture(clip.path, clip.name, clip.start + seconds) for key, clip in clips.items()
            }
            pictures |= {key: self._image(cells[row] or {}, f"{place} {key}") for key, cells in images.items()}
            pictures |= {key: Picture(f"{place} {key}", held(arrays[key][row]), form) for key, form in layouts.items()}
            values: dict[str, ArrayLike] = {key: column[row] for key, column in columns.items()}
            yield Moment((self._prefix, episode), pictures, values)

    def _image(self, cell: dict[str, Any], name: str) -> Picture:
        return Picture(name, partial(decode_image, cell["bytes"]) if cell.get("bytes") else lost)


def _columns(arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The same arrays under the dataset's names."""
    columns: dict[str, NDArray[Any]] = {}
    whole = [key for key in ("action", "actions") if key in arrays][:1]
    if parts := whole or [key for key in arrays if key.startswith("action.")]:
        columns["action"] = joined({key: arrays.pop(key) for key in parts})
    for role, keys in _ROLES.items():
        if key := next((key for key in keys if key in arrays and arrays[key].size == len(arrays[key])), None):
            columns[role] = np.ravel(arrays.pop(key))
    return columns | {f"sensors/{key}": array for key, array in arrays.items()}
