"""The `sweep` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import control
from . import options as o
from .output import (
    command,
    finish,
    reporting,
    resume_command,
)


def sweep(
    env: o.Env,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. A cluster's nodes must all see it.")],
    seeds: Annotated[int, Option(min=1, help="Seeds behind each row of the table.")] = 3,
    trials: Annotated[int, Option(min=0, help="Settings to try first.")] = 0,
    tune: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUES", help="A setting to try, as LOW..HIGH or a list of choices; repeatable."),
    ] = None,
    compare: Annotated[str, Option(metavar="LIST", help="Some of latent,pixels,state,random.")] = "",
    address: o.Address = None,
    cpus: Annotated[int | None, Option(min=1, help="Cores for each run. Default: 1 with --steps, else 2.")] = None,
    minutes: Annotated[float | None, Option(help="Wall-clock budget for each run.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Budget for each run, in the env's own steps.")] = None,
    dataset: o.Dataset = None,
    encoder: o.Encoders = None,
    frames: o.Frames = None,
    algo: o.Algo = None,
    her: o.Her = False,
    demos: o.Demos = None,
    episodes: Annotated[int, Option(min=1, help="Fresh episodes that score each run.")] = 20,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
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
    """Run several seeds, search for settings, or compare latents with pixels, the state and random play."""
    with reporting(as_json):
        playing = {"env_args": env_args, "max_episode_steps": max_episode_steps, "observe": observe, "ignore": ignore}
        seeing = {"frames": frames, "latent_dim": latent_dim, "key": key, "crop": crop, "size": size}
        result = control.sweep(
            env,
            out,
            seeds=seeds,
            trials=trials,
            tune=o.parse_pairs("--tune", tune),
            compare=compare.replace(",", " ").split(),
            address=address,
            cpus=cpus,
            dataset=dataset,
            encoder=o.encoders(encoder),
            algo=algo,
            her=her or None,
            demos=demos,
            steps=steps,
            minutes=minutes,
            episodes=episodes,
            seed=seed,
            device=device,
            force=force,
            resume=resume,
            config=config,
            settings=o.settings(sets, workers=workers, **playing, **seeing),
        )
    if result.table is None:
        finish(result, as_json, [], resume_command())
        return
    lines = [result.table.read_text("utf-8").replace("\\", ""), *(f"Failed: {error}" for error in result.errors)]
    given = {"--dataset": [dataset], "--encoder": encoder or [], "--demos": [demos], "--set": result.unset}
    options = [word for option, values in given.items() for value in values if value for word in (option, value)]
    finish(result, as_json, lines, result.config and command("run", env, "--config", result.config, *options))
