"""Records an episode as a video file."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...ae.picture import to_picture
from ...ae.preprocess import as_tensor
from ...data.envs.player import Reply
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError, import_extra
from ...data.system.files import WRITER, atomic, check_file_free
from .agent import Agent, Pilot
from .play import Watcher

_ENDINGS = (".mp4", ".mkv", ".mov")
_MIN_HEIGHT = 256


def check_video(path: Path, force: bool) -> Any:
    """Fail before any work is done if the video could not be written. Returns PyAV."""
    if path.suffix.lower() not in _ENDINGS:
        raise LatentpilotError(f"{path} is not a video's name. End it with {', '.join(_ENDINGS)}.")
    av = import_extra("av", "video", "Recording a video")
    check_file_free(path, force)
    return av


@contextmanager
def film(path: Path, pool: EnvPool, agent: Agent, force: bool) -> Iterator[Watcher]:
    """Film the first episode in real time, one picture per decision: the env's own, or else its first camera's."""
    av = check_video(path, force)
    key, encoder = next(iter(agent.policy_input.encoders.items()))
    with atomic(path) as temporary, av.open(str(temporary), "w") as container:
        container.metadata["comment"] = WRITER
        rate = Fraction((pool.fps or 30) / pool.recipe.repeat).limit_denominator(1000)
        stream = container.add_stream("h264", rate, options={"preset": "veryfast"})

        def watch(episode: int, worker: int, reply: Reply, _: Pilot) -> None:
            if episode:
                return
            frame = reply.view.observation[key]
            rendered = frame if key == pool.schema.render_key else pool.picture(worker)
            if rendered is not None and rendered.dtype == np.uint8 and rendered.shape[2:] == (3,):
                picture = Image.fromarray(rendered)
            else:
                picture = to_picture(encoder.prepare(as_tensor(pool.schema.cameras[key].channels_last(frame[None])))[0])
            zoom = -(-_MIN_HEIGHT // picture.height)
            # H.264 needs even sides.
            size = (picture.width * zoom // 2 * 2, picture.height * zoom // 2 * 2)
            if not stream.codec_context.is_open:
                stream.width, stream.height = size
            container.mux(stream.encode(av.VideoFrame.from_image(picture.resize(size, Image.Resampling.NEAREST))))

        yield watch
        container.mux(stream.encode())
