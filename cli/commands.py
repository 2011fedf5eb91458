"""The commands. Each parses its options, calls the library once, and prints."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .. import control, data
from ..data.errors import LatentpilotError
from . import options as o
from .doctor import doctor
from .export import export
from .info import info
from .inspect import inspect
from .output import (
    command,
    drift,
    finish,
    imitation_errors,
    minutes_left,
    reporting,
    resume_command,
    scores,
    time_split,
)

app = typer.Typer(
    help="Teach an agent to act from camera images: learn to see, then learn to act.",
    epilog="Example: latentpilot run Pendulum-v1 --minutes 3",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"latentpilot {line}" for line in lines)])


def _evaluate_command(agent: Path, env: str, *more: object) -> str:
    return command("evaluate", agent, *(["--env", env] if ":" in env else []), *more)


@app.command(
    epilog=_examples("run Pendulum-v1 --minutes 3", "run my_env.py:Arm --max-episode-steps 200 --out arm --minutes 10")
)
def run(
    env: o.Env,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder in runs/.")] = None,
    minutes: o.Minutes = None,
    steps: o.Steps = None,
    dataset: Annotated[Path | None, Option(help="Use these frames instead of collecting.")] = None,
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
    lines = [f"Trained for {result.env_steps:,} env steps.", time_split(result.time_split)] if result.agent else []
    if result.agent and not result.interrupted:
        following = _evaluate_command(result.agent, env, "--episodes", 100, "--seed", 1000)
        finish(result, as_json, [*lines, *scores(result)], following)
    else:
        finish(result, as_json, lines, resume_command(*([] if out else ["--out", result.folder])))


@app.command(
    epilog=_examples(
        "collect CarRacing-v3 --out frames --frames 8000", "collect CarRacing-v3 --out frames --agent agent --append"
    )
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
            seed=seed,
            device=device,
            force=force,
            config=config,
            settings=settings,
        )
    lines = [f"Recorded {result.frames:,} frames in {result.episodes:,} episodes."]
    finish(result, as_json, lines, _train_ae_command(result.dataset))


def _train_ae_command(dataset: Path) -> str:
    folder = dataset if dataset.name not in ("", "..") else dataset.resolve()
    return command("train-ae", dataset, "--out", f"{folder}.safetensors")


@app.command("import", epilog=_examples("import ~/mycar/data --out tub", "import photos --out frames --size 120x160"))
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


@app.command(
    "train-ae",
    epilog=_examples(
        "train-ae frames --out encoder.safetensors", "train-ae tub --out tub.safetensors --crop 40,0,0,0 --minutes 0.5"
    ),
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
    lines = [f"Held-out PSNR {result.val_psnr:.2f} dB; the mean image gives {result.mean_image_psnr:.2f} dB."]
    agent = result.encoder.with_name(f"{result.encoder.stem}-agent")
    following = command("train-agent", result.env or "ENV", "--encoder", result.encoder, "--out", agent)
    finish(result, as_json, lines, resume_command() if result.interrupted else following)


@app.command(
    "train-agent",
    epilog=_examples(
        "train-agent CarRacing-v3 --encoder encoder.safetensors --out agent --minutes 15",
        "train-agent CartPole-v1 --encoder pole.safetensors --out pole --algo dqn --set dqn.gamma=0.99",
        "train-agent --demos ~/mycar/data --out pilot",
    ),
)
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
    finish(result, as_json, lines, resume_command() if result.interrupted else _evaluate_command(result.agent, env))


@app.command(epilog=_examples("evaluate agent --episodes 100", "evaluate agent --env my_env.py:Arm --video arm.mp4"))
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
    watch = _evaluate_command(agent, env or "", "--episodes", 1, "--video", "episode.mp4")
    finish(result, as_json, scores(result) + [drift(result)] * bool(result.returns), None if video else watch)


app.command(epilog=_examples("export agent --out agent.onnx", "export pilot --out pilot.onnx --dataset tub"))(export)
app.command(epilog=_examples("info frames", "info agent --json"))(info)
app.command(epilog=_examples("inspect encoder.safetensors frames --out report.html"))(inspect)
app.command(epilog=_examples("doctor my_env.py:Arm", "doctor CarRacing-v3 --encoder encoder.safetensors"))(doctor)
