"""Video files, through PyAV. Each file is an episode."""

import heapq
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..dataset.shard import MAX_SIDE, check_frame_size
from ..errors import import_extra
from ..schema import IMAGE
from ..system.resources import usable_cores
from .recording import Entry, Listing, Moment, Picture, Recording, Skipped, lost

ENDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".h264", ".h265", ".hevc")
# FFmpeg goes by a file's contents, and would follow a playlist to other files and to the network.
_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,h264,hevc",
    "max_pixels": str(MAX_SIDE**2),
}
_DEPTH_FORMATS = ("gray10le", "gray12le", "gray16le", "gray16be", "grayf32le")
_SEEK_SECONDS = 5.0
_MAX_THREADS = 8
# Handing a smaller frame between threads costs more than it saves.
_THREADS_FROM_PIXELS = 480 * 360


class _Shot(NamedTuple):
    """`frame` is None where the video has a frame that cannot be trusted."""

    seconds: float
    frame: Any


class Video:
    """An open video. One that cannot be opened has no `stream`."""

    def __init__(self, listing: Listing, path: Path) -> None:
        self._av: Any = import_extra("av", "video", "Reading video")
        self.path, self.name = path, listing.name(path)
        self.stream: Any = None
        self._container: Any = None
        try:
            self._container = self._av.open(str(path.absolute()), options=_OPTIONS, metadata_errors="ignore")
        except self._av.FFmpegError:
            return
        stream = self._container.streams.best("video")
        if stream is not None and stream.codec_context is not None:
            check_frame_size(self.name, (stream.height, stream.width))
            if len(self._container.streams.video) > 1:
                listing.note(f"{self.name} has several video streams, and only stream {stream.index} is read.")
            # Otherwise a decoder paints over damage, and says nothing.
            stream.codec_context.options = {"err_detect": "explode", "max_pixels": _OPTIONS["max_pixels"]}
            threads = min(_MAX_THREADS, usable_cores()) if stream.height * stream.width >= _THREADS_FROM_PIXELS else 1
            stream.thread_type, stream.thread_count = "AUTO", threads
            self.stream, self._rate = stream, float(stream.average_rate or stream.guessed_rate or 30)
            self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._reached = 0.0

    @property
    def start(self) -> float:
        return float((self.stream.start_time or 0) * self.stream.time_base)

    @property
    def seconds(self) -> float:
        """The length that the header gives, or 0."""
        if self.stream.duration:
            return float(self.stream.duration * self.stream.time_base)
        return (self._container.duration or 0) / self._av.time_base if len(self._container.streams) == 1 else 0.0

    @property
    def length(self) -> int:
        return (self.stream.frames or round(self.seconds * self._rate)) if self.stream else 0

    def cut_at(self) -> float | None:
        """After all shots: where the frames ended, if that is well before the header says."""
        return self._reached if 0 < self._reached < min(self.start, 0) + self.seconds - 3 / self._rate else None

    def shots(self, start: float = 0.0) -> Generator[_Shot, None, None]:
        """Frames in order, from the key frame before `start`. Damage spoils all up to the next key frame."""
        tick, awaited = float(self.stream.time_base), []
        damaged = spoiled = False
        for packet in self._packets(int(start / tick)):
            if packet is not None and packet.size and packet.pts is not None and not packet.is_discard:
                heapq.heappush(awaited, packet.pts)
                self._reached = max(self._reached, (packet.pts + (packet.duration or 0)) * tick)
            try:
                frames = self.stream.codec_context.decode(packet)
            except self._av.FFmpegError:
                frames, damaged, spoiled = [], True, True
            for frame in frames:
                spoiled = frame.is_corrupt or (spoiled and not frame.key_frame)
                while awaited and (frame.pts is None or awaited[0] <= frame.pts):
                    if (earlier := heapq.heappop(awaited)) != frame.pts and damaged:
                        yield _Shot(earlier * tick, None)
                yield _Shot((frame.pts or 0) * tick, None if spoiled else frame)
        if damaged:
            yield from (_Shot(pts * tick, None) for pts in sorted(awaited))

    def _packets(self, start: int) -> Iterator[Any]:
        """The last is None, which drains the decoder."""
        try:
            if start > 0:
                self._container.seek(start, stream=self.stream)
            yield from (packet for packet in self._container.demux(self.stream) if packet.size)
        except self._av.FFmpegError:
            # The frames that this loses are reported by whoever expected them.
            pass
        yield None

    def picture(self, shot: _Shot) -> Picture:
        decode = lost if shot.frame is None else partial(self._upright, shot.frame)
        return Picture(f"{self.name} at {shot.seconds:.3f} s", decode)

    def _upright(self, frame: Any) -> NDArray[Any]:
        depth = frame.format.name in _DEPTH_FORMATS
        # One reformatter serves all frames, as setting one up costs more than converting a small frame.
        pixels = (frame if depth else self._reformatter.reformat(frame, format="rgb24", threads=1)).to_ndarray()
        turns = round(frame.rotation / 90)
        return np.atleast_3d(np.rot90(pixels, turns) if turns else pixels)

    def close(self) -> None:
        if self._container is not None:
            self._container.close()


def read_videos(listing: Listing) -> Recording:
    paths, length = listing.ending_in(ENDINGS), 0
    for path in paths:
        with closing(Video(listing, path)) as video:
            length += video.length
    return Recording(length, (entry for path in paths for entry in _entries(listing, path)), paths)


def _entries(listing: Listing, path: Path) -> Iterator[Entry]:
    with closing(Video(listing, path)) as video:
        found = False
        for shot in video.shots() if video.stream else ():
            found = True
            yield Moment(video.name, {IMAGE: video.picture(shot)}, {})
        if not found:
            yield Skipped(video.name)
        elif (end := video.cut_at()) is not None:
            yield Skipped(f"{video.name} from {end:.3f} s on")


class Playhead:
    """Finds one camera's frames by file and time. It is quickest when asked for them in order."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._video: Video | None = None
        self._shots: Iterator[_Shot] = iter(())
        self._shot: _Shot | None = None
        self._asked = -math.inf

    def pictures(self, path: Path, times: Iterable[float], tolerance: float, end: float) -> Iterator[Picture]:
        """The frame at each time. From `end` on, the video belongs to another episode."""
        for seconds in times:
            if self._video is None or path != self._video.path or not 0 <= seconds - self._asked < _SEEK_SECONDS:
                self.close()
                self._video = Video(self._listing, path)
                self._shots = self._video.shots(max(0.0, seconds - tolerance)) if self._video.stream else iter(())
                self._shot = next(self._shots, None)
            self._asked = seconds
            while self._shot and self._shot.seconds < seconds - tolerance:
                self._shot = next(self._shots, None)
            on_time = self._shot and self._shot.seconds <= min(seconds + tolerance, end - tolerance)
            yield self._video.picture(self._shot if self._shot and on_time else _Shot(seconds, None))

    def close(self) -> None:
        self._shots = iter(())
        if self._video is not None:
            self._video.close()
