"""LeRobot datasets of versions 2 and 3: Parquet tables with a row for each frame, beside videos."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..errors import LatentpilotError, import_extra
from .arrays import Camera, frame_layout, from_arrow, held, moments, role_of, sort_arrays
from .decoding import decode_image
from .recording import Decode, Entry, Listing, Picture, Recording, Skipped, lost, parsing, some
from .video import Playhead, Video

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index")
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")
_BATCH_ROWS = 64
_DEPTH_CODES = 4096


class _Depth(msgspec.Struct, rename=lambda name: name if name == "depth_unit" else f"video.{name}"):
    """How a video's 12-bit codes stand for distances. Its bounds are in metres, whatever `depth_unit` was recorded."""

    depth_min: float | None = None
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True
    depth_unit: str | None = None


class _Feature(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...] = ()
    info: _Depth | None = None


class _Info(msgspec.Struct):
    codebase_version: str
    fps: Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, _Feature]
    data_path: str
    video_path: str | None = None
    chunks_size: Annotated[int, msgspec.Meta(gt=0)] = 1000
    total_frames: int = 0
    total_episodes: int | None = None
    total_tasks: int = 1


class _Listed(msgspec.Struct):
    episode_index: int
    length: int | None = None


class _Clip(NamedTuple):
    """Where one camera's frames of one episode lie. Without an `end`, it is the whole video."""

    path: Path
    start: float = 0.0
    end: float | None = None
    frames: int | None = None


class _Episode(NamedTuple):
    length: int | None
    table: Path
    clips: dict[str, _Clip]


def read_lerobot(listing: Listing) -> Recording | None:
    sets = [
        _LeRobot(listing, folder.parent)
        for folder, files in listing.folders.items()
        if folder.name == "meta" and "info.json" in files and folder != listing.root
    ]
    if not sets:
        return None
    entries = (entry for each in sets for entry in each.entries())
    return Recording(sum(each.info.total_frames for each in sets), entries, [p for each in sets for p in each.paths()])


class _LeRobot:
    def __init__(self, listing: Listing, root: Path) -> None:
        self._listing, self._root, self._meta = listing, root, f"{listing.prefix(root)}meta"
        self.info = listing.json(root / "meta/info.json", _Info)
        version = self.info.codebase_version.strip().lower().removeprefix("v").partition(".")[0]
        if version not in ("2", "3"):
            raise LatentpilotError(
                f"{self._meta}/info.json is of LeRobot {self.info.codebase_version}, and only versions 2 and 3 are "
                "read. Convert it with LeRobot's own scripts, or upgrade latentpilot."
            )
        arrow: Any = import_extra("pyarrow", "lerobot", "Reading a LeRobot dataset")
        self._parquet: Any = import_extra("pyarrow.parquet", "lerobot", "Reading a LeRobot dataset")
        self._damage = (arrow.ArrowException, OSError, KeyError, TypeError, ValueError)
        self._videos = [key for key, feature in self.info.features.items() if feature.dtype.strip().lower() == "video"]
        self._episodes = dict(self._list_version_2() if version == "2" else self._list_version_3())
        if not self._episodes:
            if self.info.total_episodes != 0:
                raise LatentpilotError(f"{self._meta}/episodes is missing or empty. Copy the whole dataset again.")
            listing.note(f"{self._meta} lists no episodes, so that dataset is skipped.")
        elif (missing := (self.info.total_episodes or 0) - len(self._episodes)) > 0:
            listing.note(f"{self._meta} lists {missing:,} fewer episodes than its info.json counts.")
        self._tables: dict[Path, set[int]] = defaultdict(set)
        for index, episode in self._episodes.items():
            self._tables[episode.table].add(index)
        for key in list(self._videos) if self._episodes else ():
            self._check_videos(key)

    def paths(self) -> Iterator[Path]:
        yield from (self._root / "meta", self._root / "README.md")
        for episode in self._episodes.values():
            yield from (episode.table, *(clip.path for clip in episode.clips.values()))

    def _file(self, template: str | None, **fields: object) -> Path:
        """Not `str.format`, whose templates can reach into objects."""
        file = _FIELD.sub(lambda field: str(fields.get(field[1], field[0])).zfill(int(field[2] or 0)), template or "")
        path = PureWindowsPath(file)
        if not file or "{" in file or path.anchor or ".." in path.parts:
            raise LatentpilotError(f"{self._meta} gives {template!r} as a path within the dataset. Correct it.")
        return self._root / path.as_posix()

    def _contradiction(self, path: Path, problem: str) -> LatentpilotError:
        return LatentpilotError(
            f"the index in {self._meta} contradicts {self._listing.name(path)}: {problem}. Frames would get the wrong "
            "actions. Download it again, or repeat the conversion or merge that made it."
        )

    def _list_version_2(self) -> Iterator[tuple[int, _Episode]]:
        path = self._root / "meta/episodes.jsonl"
        listed = self._listing.json(path, list[_Listed]) if path.exists() else []
        for each in sorted(listed, key=lambda each: each.episode_index):
            at = {"episode_index": each.episode_index, "episode_chunk": each.episode_index // self.info.chunks_size}
            clips = {key: _Clip(self._file(self.info.video_path, video_key=key, **at)) for key in self._videos}
            yield each.episode_index, _Episode(each.length, self._file(self.info.data_path, **at), clips)

    def _list_version_3(self) -> Iterator[tuple[int, _Episode]]:
        def place(row: dict[str, Any], of: str) -> dict[str, Any]:
            return {field: row[f"{of}/{field}"] for field in ("chunk_index", "file_index")}

        def clip(row: dict[str, Any], key: str) -> _Clip:
            start, end = (float(row[f"videos/{key}/{side}_timestamp"]) for side in ("from", "to"))
            path = self._file(self.info.video_path, video_key=key, **place(row, f"videos/{key}"))
            return _Clip(path, start, end, round((end - start) * self.info.fps))

        folder = self._root / "meta/episodes"
        for path in (path for path in self._listing.ending_in((".parquet",)) if path.is_relative_to(folder)):
            with parsing(self._listing.name(path), "an index", self._damage), self._parquet.ParquetFile(path) as file:
                for row in file.read([key for key in file.schema_arrow.names if key[:6] != "stats/"]).to_pylist():
                    clips = {key: clip(row, key) for key in self._videos if f"videos/{key}/file_index" in row}
                    table = self._file(self.info.data_path, **place(row, "data"))
                    yield row["episode_index"], _Episode(row.get("length"), table, clips)

    def _check_videos(self, key: str) -> None:
        """Hold the index against what the videos' headers say, before any frame is decoded."""
        claims: dict[Path, list[tuple[_Clip, int]]] = defaultdict(list)
        for index, episode in self._episodes.items():
            if key in episode.clips:
                claims[episode.clips[key].path].append((episode.clips[key], index))
        if not any(path.exists() for path in claims):
            self._listing.note(f'The camera "{key}" is left out, as none of its videos is there.')
            self._videos.remove(key)
        slack = 1.5 / self.info.fps
        for path, clips in claims.items():
            with closing(Video(self._listing, path)) as video:
                start, seconds, frames = (video.start, video.seconds, video.length) if video.stream else (0, 0, 0)
            reached = 0.0
            for clip, index in sorted(clips) if seconds else ():
                if clip.end is None:
                    self._episodes[index].clips[key] = _Clip(path, start, start + seconds, frames)
                elif clip.start < reached - slack or clip.end > start + seconds + slack:
                    where = "within another episode" if clip.start < reached - slack else f"in a video of {seconds:g} s"
                    raise self._contradiction(path, f"episode {index} is at {clip.start:g} to {clip.end:g} s, {where}")
                reached = clip.end or 0.0

    def entries(self) -> Iterator[Entry]:
        with ExitStack() as stack:
            heads = {key: stack.enter_context(closing(Playhead(self._listing))) for key in self._videos}
            for table in self._tables:
                name, done = self._listing.name(table), 0
                try:
                    with self._parquet.ParquetFile(table, buffer_size=1 << 20, pre_buffer=False) as file:
                        for entry in self._table(file, table, heads):
                            done += 1
                            yield entry
                except self._damage:
                    yield Skipped(f"{name} from row {done} on" if done else name)

    def _table(self, file: Any, table: Path, heads: dict[str, Playhead]) -> Iterator[Entry]:
        name, note, keys = self._listing.name(table), self._listing.note, file.schema_arrow.names
        for key, feature in self.info.features.items():
            if key not in keys and (kind := feature.dtype.strip().lower()) != "video":
                if len(feature.shape) == 3 and kind != "image":
                    raise LatentpilotError(
                        f'{self._meta}/info.json says that "{key}" is {feature.dtype!r}, not "video", but it is not in '
                        f"{name}. Correct its dtype."
                    )
                note(f'"{key}" is left out, as the tables lack it.')
        first = next(file.iter_batches(1, use_threads=False), None)
        cameras = {key: found for key in keys if first and (found := _stored_camera(file, first, key, name))}
        columns = file.read([key for key in keys if key not in (*cameras, *heads)], use_threads=False)
        arrays = {key: from_arrow(columns[key].combine_chunks()) for key in columns.column_names}
        episodes, times = arrays["episode_index"].ravel(), arrays["timestamp"].ravel().astype(float)
        runs = self._runs(table, episodes, times)
        for key, head in heads.items():
            clips = map(partial(self._clip, head, key, times), runs, runs.values())
            cameras[key] = Camera(len(times), itertools.chain.from_iterable(clips))
        ignored = _BOOKKEEPING if self.info.total_tasks > 1 else (*_BOOKKEEPING, "task_index")
        others = sort_arrays(name, {key: array for key, array in arrays.items() if key not in ignored}, note)[1]
        advice = f"Check that {self._meta} lists a camera, and that its videos are there."
        entries = moments(name, cameras, others, note, episodes, advice=advice)
        unlisted = {(name, index) for index in runs if index not in self._episodes}
        return (entry for entry in entries if isinstance(entry, Skipped) or entry.episode not in unlisted)

    def _runs(self, table: Path, episodes: NDArray[Any], times: NDArray[Any]) -> dict[int, slice]:
        """Each episode's rows, which must be where the index puts them, and as many."""
        runs: dict[int, slice] = {}
        for start, stop in itertools.pairwise([*np.flatnonzero(np.diff(episodes, prepend=-1)), len(episodes)]):
            index, rows = int(episodes[start]), stop - start
            listed = self._episodes.get(index, _Episode(None, table, {}))
            if index in runs or (np.diff(times[start:stop]) < 0).any():
                raise self._contradiction(table, f"the rows of episode {index} are out of order")
            if listed.table != table:
                raise self._contradiction(table, f"episode {index} should be in {self._listing.name(listed.table)}")
            if listed.length not in (None, rows):
                raise self._contradiction(table, f"episode {index} has {rows:,} rows, not {listed.length:,}")
            runs[index] = slice(start, stop)
        if odd := [str(index) for index in sorted(self._tables[table] ^ runs.keys())]:
            name = self._listing.name(table)
            self._listing.note(f"These episodes are skipped, as either {name} or the index lacks them: {some(odd)}.")
        return runs

    def _clip(self, head: Playhead, key: str, times: NDArray[Any], index: int, rows: slice) -> Iterator[Picture]:
        times, interval = times[rows], 1 / self.info.fps
        if index not in self._episodes or key not in self._episodes[index].clips:
            return itertools.repeat(Picture(f"episode {index} {key}", lost), len(times))
        path, start, end, frames = self._episodes[index].clips[key]
        if end is not None and frames == len(times):
            # A frame for each row pairs them, however the clock that stamped the rows ran.
            interval = (end - start) / len(times)
            times = interval * np.arange(len(times))
        elif frames is not None and frames < len(times) - 1:
            raise self._contradiction(path, f"episode {index} has {len(times):,} rows, but {frames:,} frames")
        elif frames is not None:
            self._listing.note(f'Where "{key}" has more or fewer frames than rows, they are paired by timestamp.')
        pictures = head.pictures(path, (start + times).tolist(), interval / 2, np.inf if end is None else end)
        if (depth := self.info.features[key].info) is None or depth.depth_min is None:
            return pictures
        to_depth = partial(_look_up, _distances(depth, depth.depth_min, key), key)
        return (picture.changed(to_depth) for picture in pictures)


def _stored_camera(file: Any, first: Any, key: str, name: str) -> Camera | None:
    """A column of the table that holds image files or frames, going by its first row."""
    files = sorted(getattr(first[key].type, "names", ())) == ["bytes", "path"]
    sample = None if files or role_of(key) else from_arrow(first[key])
    layout = None if sample is None else frame_layout(f"{name} {key}", sample.shape, sample.dtype)

    def decodes() -> Iterator[Decode]:
        for batch in file.iter_batches(_BATCH_ROWS, columns=[key], use_threads=False):
            if files:
                yield from (partial(decode_image, (cell or {}).get("bytes") or b"") for cell in batch[key].to_pylist())
            else:
                frames = from_arrow(batch[key])
                yield from map(held, frames) if frames.ndim > 1 else [lost] * len(frames)

    pictures = (Picture(f"{name} row {row} {key}", each, layout or "HWC") for row, each in enumerate(decodes()))
    return Camera(file.metadata.num_rows, pictures) if files or layout else None


def _distances(depth: _Depth, near: float, key: str) -> NDArray[Any]:
    """What each code stands for: whole millimetres, unless the camera gave metres or sees too far for 16 bits."""
    far, shift = depth.depth_max, depth.shift
    if not near < far < np.inf or (depth.use_log and near + shift <= 0):
        raise LatentpilotError(f'"{key}" has a depth range of {near:g} to {far:g} m, shifted by {shift:g}. Correct it.')
    spaced = np.geomspace if depth.use_log else np.linspace
    metres = spaced(near + shift, far + shift, _DEPTH_CODES) - shift
    # A missing reading is clipped to the first code, and is 0 again here.
    metres[0] = 0
    if depth.depth_unit == "m":
        return metres.astype(np.float32)
    return (1000 * metres).round().astype(np.uint16 if near >= 0 and far < 65.5 else np.float32)


def _look_up(distances: NDArray[Any], key: str, codes: NDArray[Any]) -> NDArray[Any]:
    if codes.dtype != np.uint16 or codes.max() >= _DEPTH_CODES:
        raise LatentpilotError(f'"{key}" is declared as depth, but its video is not 12-bit grey. Download it again.')
    return distances[codes]
