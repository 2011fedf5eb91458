"""The commands that make datasets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import control, data
from . import options as o
from .output import (
    command,
    finish,
    reporting,
)


def collect(
    env: o.Env,
    out: Annotated[Path, Option(metavar="DATASET", help="The folder to record into.")],
    frames: o.Frames = None,
    agent: Annotated[Path | None, Option(help="Play this agent instead of exploring at random.")] = None,
    teleop: Annotated[bool, Option("--teleop", help="Drive from the keyboard, in real time.")] = False,
    encoder: Annotated[
        list[str] | None, Option("--encoder", metavar="ENCODER", help="With --teleop, show its reconstruction.")
    ] = None,
    append: Annotated[bool, Option("--append", help="Add to an existing dataset.")] = False,
    address: o.Address = None,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
    realtime: o.Realtime = False,
    hz: o.Hz = None,
    neutral: o.Neutral = None,
    max_change: o.MaxChange = None,
    workers: o.Workers = None,
    observe: o.Observe = None,
    ignore: o.Ignore = None,
    seed: o.Seed = 0,
    device: o.Device = "cpu",
    config: o.Config = None,
    sets: o.Sets = None,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Record an env's frames into a dataset."""
    with reporting(as_json):
        settings = o.settings(
            sets,
            env_args=env_args,
            max_episode_steps=max_episode_steps,
            workers=workers,
            observe=observe,
            ignore=ignore,
        )
        settings |= o.real_time(realtime, hz, neutral, max_change)
        result = control.collect(
            env,
            out,
            frames=frames,
            agent=agent,
            teleop=teleop,
            encoder=o.encoders(encoder),
            append=append,
            address=address,
            seed=seed,
            device=device,
            force=force,
            config=config,
            settings=settings,
        )
    lines = [f"Recorded {result.frames:,} frames in {result.episodes:,} episodes."]
    finish(result, as_json, lines, _train_ae_command(result.dataset))


def import_frames(
    source: Annotated[Path, Argument(help="Images, video, a tub, npz, Minari, robomimic or LeRobot; or a zip or tar.")],
    out: Annotated[Path, Option(metavar="DATASET", help="The folder to write.")],
    size: Annotated[str | None, Option(metavar="HxW", help="Resize every frame.")] = None,
    every: Annotated[int, Option(min=1, metavar="N", help="Keep every Nth frame.")] = 1,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Turn recordings that you already have into a dataset."""
    with reporting(as_json):
        result = data.import_frames(source, out, size=o.parse_size(size), every=every, force=force)
    lines = [f"Imported {result.frames:,} frames in {result.episodes:,} episodes."]
    if result.skipped:
        lines += [
            f"Skipped {result.skipped:,} that could not be read:",
            *(f"  {name}" for name in result.skipped_files[:20]),
        ]
    finish(result, as_json, lines, _train_ae_command(result.dataset))


def _train_ae_command(dataset: Path) -> str:
    folder = dataset if dataset.name not in ("", "..") else dataset.resolve()
    return command("train-ae", dataset, "--out", f"{folder}.safetensors")
