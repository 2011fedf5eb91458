"""The commands that train one stage."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import control
from ..data.errors import LatentpilotError
from . import options as o
from .output import (
    command,
    evaluate_command,
    finish,
    imitation_errors,
    minutes_left,
    reporting,
    resume_command,
    time_split,
)


def train_ae(
    datasets: Annotated[list[Path], Argument(metavar="DATASET...", help="Datasets or recordings of one camera set.")],
    out: Annotated[Path, Option(metavar="ENCODER", help="The .safetensors file to write.")],
    start: Annotated[Path | None, Option("--from", metavar="ENCODER", help="Fine-tune this encoder.")] = None,
    minutes: o.Minutes = None,
    steps: Annotated[int | None, Option(min=1, help="Budget in gradient steps.")] = None,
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
    """Train a denoising autoencoder on recorded frames. One minute unless told otherwise."""
    with reporting(as_json):
        settings = o.settings(sets, latent_dim=latent_dim, key=key, crop=crop, size=size)
        result = control.train_ae(
            datasets,
            out,
            start=start,
            steps=steps,
            minutes=minutes_left(minutes),
            seed=seed,
            device=device,
            force=force,
            resume=resume,
            config=config,
            settings=settings,
        )
    if result.rank:
        return
    lines = [f"Held-out PSNR {result.val_psnr:.2f} dB; the mean image gives {result.mean_image_psnr:.2f} dB."]
    agent = result.encoder.with_name(f"{result.encoder.stem}-agent")
    following = command("train-agent", result.env or "ENV", "--encoder", result.encoder, "--out", agent)
    finish(result, as_json, lines, resume_command() if result.interrupted else following)


def train_agent(
    out: Annotated[Path, Option(metavar="AGENT", help="The folder to write.")],
    env: Annotated[
        str | None, Argument(metavar="[ENV]", help="A Gymnasium id, module:id, or file.py:Class.", show_default=False)
    ] = None,
    encoder: o.Encoders = None,
    algo: o.Algo = None,
    her: o.Her = False,
    demos: o.Demos = None,
    minutes: o.Minutes = None,
    steps: o.Steps = None,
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
    device: o.Device = "auto",
    config: o.Config = None,
    sets: o.Sets = None,
    force: o.Force = False,
    resume: o.Resume = False,
    as_json: o.Json = False,
) -> None:
    """Train a small agent on an encoder's latents. Five minutes unless told otherwise.

    With --demos and no ENV, it imitates the recorded driver.
    """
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
        given, shared = o.encoders(encoder), {"seed": seed, "device": device, "force": force, "config": config}
    if env is None:
        with reporting(as_json):
            if demos is None or algo or her or resume:
                raise LatentpilotError(
                    "Name an ENV. Only imitating --demos needs none, and takes no --algo, --her or --resume."
                )
            result = control.imitate(
                demos, given, out, steps=steps, minutes=minutes_left(minutes), settings=settings, **shared
            )
        following = command("export", result.agent, "--dataset", demos, "--out", f"{result.agent.resolve().name}.onnx")
        finish(result, as_json, imitation_errors(result), following)
        return
    with reporting(as_json):
        if given is None:
            raise LatentpilotError("Name an --encoder, or let latentpilot run train one.")
        result = control.train_agent(
            env,
            given,
            out,
            algo=algo,
            her=her or None,
            demos=demos,
            steps=steps,
            minutes=minutes_left(minutes),
            resume=resume,
            settings=settings,
            **shared,
        )
    best = "" if result.best_return is None else f" Its best evaluation gave {result.best_return:.1f}."
    lines = [f"Trained for {result.env_steps:,} env steps.{best}", time_split(result.time_split)]
    finish(result, as_json, lines, resume_command() if result.interrupted else evaluate_command(result.agent, env))
