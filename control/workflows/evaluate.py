"""`latentpilot evaluate`: an agent's returns, whether it looks at its images, and a video."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...ae.picture import to_picture
from ...ae.preprocess import as_tensor
from ...data.envs.make import names_code
from ...data.envs.player import Reply, success_rate
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError, import_extra
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import WRITER, PathLike, atomic, check_file_free
from ...data.system.progress import Progress
from ...data.system.resources import default_workers
from ..agent.agent import Agent, Pilot
from ..agent.drift import LOST
from ..agent.play import Watcher, play
from ..agent.store import load_agent
from ..config.resolve import CommandLine, Overrides, resolve_to_play

_KEPT = 512
# Of the action range, or of all discrete decisions.
_NOTICEABLE = 0.005
_ENDINGS = (".mp4", ".mkv", ".mov")
_MIN_HEIGHT = 256


@dataclass(frozen=True)
class Evaluation:
    """Episode i was reset with seed `seed + i`. The scores are None if it was stopped before one had ended.

    `lost_share` is the share of decisions with a drift above 1. It and `mean_drift` are None with no drift score.
    `max_episode_steps` is the time limit in force. `cut_episodes` had stalled or would not end, and were cut off.
    """

    env: str
    env_args: dict[str, Any]
    max_episode_steps: int | None
    mean_return: float | None
    std_return: float | None
    returns: list[float]
    lengths: list[int]
    cut_episodes: int
    success_rate: float | None
    uses_images: bool | None
    mean_drift: float | None
    lost_share: float | None
    video: Path | None
    seconds: float
    interrupted: bool
    timing: Timing | None = None


@stop_gently()
def evaluate(
    agent: Agent | PathLike,
    *,
    env: str | None = None,
    episodes: int = 20,
    video: PathLike | None = None,
    seed: int = 0,
    device: str = "cpu",
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Evaluation:
    """Play fresh episodes of the agent's env, or of `env`, with its own physics, reward and time limit."""
    if episodes < 1:
        raise LatentpilotError(f"Play one episode or more, not {episodes}.")
    if force and video is None:
        raise LatentpilotError("--force would have no effect, as only a --video is written. Leave it out.")
    agent = agent if isinstance(agent, Agent) else load_agent(agent, device)
    stored = agent.interface.recipe
    if env is None and not stored.id:
        raise LatentpilotError("This agent learned from a recording, which names no env. Give one with --env.")
    if env is None and names_code(stored.id):
        raise LatentpilotError(
            f"This agent was trained in {stored.id!r}, which is code, and a file is never run unless you name it. "
            "If you trust it, pass it with --env."
        )
    chosen = resolve_to_play(env or stored.id, config, settings, stored)
    if chosen.env.realtime and seed:
        raise LatentpilotError("--seed would have no effect, as a real env is never reseeded. Leave it out.")
    if isinstance(settings, CommandLine) and chosen.env.realtime and chosen.workers != 1:
        settings.refuse("a real env is never copied", "workers")
    if video is not None:
        check_video(Path(video), force)
    with EnvPool(chosen.env, min(episodes, chosen.workers or default_workers())) as pool:
        return evaluate_on(pool, agent, episodes, seed, Budget(), video, force)


def evaluate_on(
    pool: EnvPool,
    agent: Agent,
    episodes: int,
    seed: int,
    budget: Budget,
    video: PathLike | None,
    force: bool,
    overtime: float = 0.0,
) -> Evaluation:
    """Evaluate in a borrowed pool."""
    image_use, path = ImageUse(agent), None if video is None or stop_requested() else Path(video)
    drifts: list[float] = []
    cut: list[int] = []

    def note(episode: int, worker: int, reply: Reply, pilot: Pilot) -> None:
        if reply.outcome.cut:
            cut.append(episode)
        if agent.drift_detector and not reply.outcome.episode:
            drifts.append(agent.drift_detector.score(agent.interface.schema, reply.view.observation))

    with Progress("evaluate") as progress, ExitStack() as stack:
        watchers = [image_use.watch, note, *([stack.enter_context(_film(path, pool, agent, force))] if path else [])]
        played = play(pool, agent, range(seed, seed + episodes), budget, progress, watchers, overtime)
    returns = [episode.total_reward for episode in played]
    return Evaluation(
        env=pool.recipe.id,
        env_args=pool.recipe.args,
        max_episode_steps=pool.time_limit,
        mean_return=fmean(returns) if played else None,
        std_return=pstdev(returns) if played else None,
        returns=returns,
        lengths=[episode.length for episode in played],
        cut_episodes=sum(episode < len(played) for episode in cut),
        success_rate=success_rate(played),
        uses_images=image_use.uses_images() if played else None,
        mean_drift=fmean(drifts) if drifts else None,
        lost_share=fmean(drift > LOST for drift in drifts) if drifts else None,
        video=path,
        seconds=budget.elapsed,
        interrupted=stop_requested(),
        timing=pool.timing,
    )


def check_video(path: Path, force: bool) -> Any:
    """Fail before any work is done if the video could not be written. Returns PyAV."""
    if path.suffix.lower() not in _ENDINGS:
        raise LatentpilotError(f"{path} is not a video's name. End it with {', '.join(_ENDINGS)}.")
    av = import_extra("av", "video", "Recording a video")
    check_file_free(path, force)
    return av


@contextmanager
def _film(path: Path, pool: EnvPool, agent: Agent, force: bool) -> Iterator[Watcher]:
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


class ImageUse:
    """Keeps an even sample of the policy's inputs, then gives each one another moment's images."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._inputs: list[Tensor] = []
        self._seen, self._every = 0, 1

    def watch(self, episode: int, worker: int, reply: Reply, pilot: Pilot) -> None:
        if self._seen % self._every == 0:
            self._inputs.append(pilot.inputs)
            if len(self._inputs) == 2 * _KEPT:
                self._inputs, self._every = self._inputs[::2], 2 * self._every
        self._seen += 1

    def uses_images(self) -> bool:
        policy, images = self._agent.policy, self._agent.policy_input.from_images
        inputs = torch.cat(self._inputs)
        others = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))]
        memory = policy.initial_memory(len(inputs))
        before, after = (policy(rows, memory)[0] for rows in (inputs, torch.where(images, others, inputs)))
        change = (before != after).float() if policy.head == "argmax" else (before - after).abs() / 2
        return bool(change.amax(1).mean() > _NOTICEABLE)
