"""The `run` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import control
from . import options as o
from .output import (
    evaluate_command,
    finish,
    minutes_left,
    reporting,
    resume_command,
    scores,
    time_split,
)


def run(
    env: o.Env,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder in runs/.")] = None,
    minutes: o.Minutes = None,
    steps: o.Steps = None,
    dataset: o.Dataset = None,
    encoder: o.Encoders = None,
    frames: o.Frames = None,
    algo: o.Algo = None,
    her: o.Her = False,
    demos: o.Demos = None,
    episodes: Annotated[int | None, Option(min=1, help="Episodes in each evaluation. Default: up to 8.")] = None,
    video: o.Video = None,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
    realtime: o.Realtime = False,
    hz: o.Hz = None,
    neutral: o.Neutral = None,
    max_change: o.MaxChange = None,
    workers: o.Workers = None,
    observe: o.Observe = None,
    ignore: o.Ignore = None,
    latent_dim: o.LatentDim = None,
    key: o.Key = None,
    crop: o.Crop = None,
    size: o.Size = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    config: o.Config = None,
    sets: o.Sets = None,
    force: o.Force = False,
    resume: o.Resume = False,
    as_json: o.Json = False,
) -> None:
    """Collect frames, train an encoder and an agent, and evaluate it. Five minutes unless told otherwise."""
    with reporting(as_json):
        settings = o.settings(
            sets,
            env_args=env_args,
            max_episode_steps=max_episode_steps,
            workers=workers,
            frames=frames,
            latent_dim=latent_dim,
            key=key,
            crop=crop,
            size=size,
            observe=observe,
            ignore=ignore,
        )
        settings |= o.real_time(realtime, hz, neutral, max_change)
        result = control.run(
            env,
            out,
            dataset=dataset,
            encoder=o.encoders(encoder),
            algo=algo,
            her=her or None,
            demos=demos,
            steps=steps,
            minutes=minutes_left(minutes),
            episodes=episodes,
            video=video,
            seed=seed,
            device=device,
            force=force,
            resume=resume,
            config=config,
            settings=settings,
        )
    trained = f"Trained for {result.env_steps:,} env steps{f', in {result.rounds} rounds' * (result.rounds > 1)}."
    lines = [trained, time_split(result.time_split)] if result.agent else []
    if result.agent and not result.interrupted:
        following = evaluate_command(result.agent, env, "--episodes", 100, "--seed", 1000)
        finish(result, as_json, [*lines, *scores(result)], following)
    else:
        finish(result, as_json, lines, resume_command(*([] if out else ["--out", result.folder])))
