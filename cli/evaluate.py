"""The `evaluate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import control
from . import options as o
from .output import (
    drift,
    evaluate_command,
    finish,
    reporting,
    scores,
)


def evaluate(
    agent: Annotated[Path, Argument(metavar="AGENT", help="An agent's folder.")],
    env: Annotated[str | None, Option(help="Play this env. Needed for one from your own file or module.")] = None,
    episodes: Annotated[int, Option(min=1, help="Episode i is reset with seed SEED + i.")] = 20,
    video: o.Video = None,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
    realtime: o.Realtime = False,
    hz: o.Hz = None,
    neutral: o.Neutral = None,
    max_change: o.MaxChange = None,
    workers: o.Workers = None,
    seed: o.Seed = 0,
    device: o.Device = "cpu",
    config: o.Config = None,
    sets: o.Sets = None,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Play fresh episodes with a trained agent and report its return."""
    with reporting(as_json):
        settings = o.settings(sets, env_args=env_args, max_episode_steps=max_episode_steps, workers=workers)
        settings |= o.real_time(realtime, hz, neutral, max_change)
        result = control.evaluate(
            agent,
            env=env,
            episodes=episodes,
            video=video,
            seed=seed,
            device=device,
            force=force,
            config=config,
            settings=settings,
        )
    watch = evaluate_command(agent, env or "", "--episodes", 1, "--video", "episode.mp4")
    finish(result, as_json, scores(result) + [drift(result)] * bool(result.returns), None if video else watch)
