"""The commands that train: one stage, all of them, or all of them many times."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from .. import control
from ..data.errors import LatentpilotError
from . import options as o
from . import output
from .declare import Option, Settings, command
from .output import Report, figures, line, minutes_left


def _refuse_skipped_stages(settings: Settings, options: dict[str, Any]) -> None:
    if "dataset" in options or "encoder" in options:
        settings.refuse("no frames are recorded when you give --dataset or --encoder", "collect")
    # The pixels baseline crops and resizes as a new encoder would.
    if "encoder" in options and "pixels" not in options.get("compare", ()):
        settings.refuse("no encoder is trained when you give --encoder", "ae")


@command(
    [o.out("DIR", "Default: a new folder in runs/.", None), o.MINUTES, o.STEPS, o.DATASET, o.ENCODER, o.FRAMES],
    o.LEARNER,
    [Option("--episodes", int, "Episodes in each evaluation. Default: up to 8.", min=1, same_as="agent.eval_episodes")],
    [o.VIDEO, *o.ENV, *o.REAL_TIME, *o.NEW_ENCODER, *o.TRAINING],
)
def run(env: o.Env, *, settings: Settings, minutes: float | None = None, **options: Any) -> Report:
    """Collect frames, train an encoder and an agent, and evaluate it. Five minutes unless told otherwise."""
    _refuse_skipped_stages(settings, options)
    result = control.run(env, minutes=minutes_left(minutes), settings=settings, **options)
    trained = f"Trained for {result.env_steps:,} env steps{f', in {result.rounds} rounds' * (result.rounds > 1)}."
    lines = [trained, output.time_split(result.time_split)] if result.agent else []
    if result.agent and not result.interrupted:
        following = output.evaluate_line(result.agent, env, "--episodes", 100, "--seed", 1000)
        return Report(result, [*lines, *output.scores(result)], following)
    return Report(result, lines, output.resume_line(*([] if "out" in options else ["--out", result.folder])))


@command(
    [o.out("ENCODER", "The .safetensors file to write.")],
    [Option("--from", Path, "Fine-tune this encoder.", metavar="ENCODER", keyword="start")],
    [replace(o.MINUTES, same_as="ae.minutes"), replace(o.STEPS, help="Budget in gradient steps.", same_as="ae.steps")],
    [*o.NEW_ENCODER, *o.TRAINING],
)
def train_ae(
    datasets: Annotated[list[Path], Argument(metavar="DATASET...", help="Datasets or recordings of one camera set.")],
    *,
    minutes: float | None = None,
    **options: Any,
) -> Report | None:
    """Train a denoising autoencoder on recorded frames. One minute unless told otherwise."""
    options["settings"].keep_to("ae")
    result = control.train_ae(datasets, minutes=minutes_left(minutes), **options)
    if result.rank:
        return None
    lines = [f"Held-out PSNR {result.val_psnr:.2f} dB; the mean image gives {result.mean_image_psnr:.2f} dB."]
    following = output.resume_line() if result.interrupted else output.train_agent_line(result.env, result.encoder)
    return Report(result, lines, following)


@command(
    [o.out("AGENT", "The folder to write."), o.ENCODER, *o.LEARNER, o.MINUTES, o.STEPS],
    [*o.ENV, *o.REAL_TIME, *o.TRAINING],
)
def train_agent(
    env: Annotated[str | None, o.ENV_ARGUMENT(metavar="[ENV]")] = None, *, minutes: float | None = None, **options: Any
) -> Report:
    """Train a small agent on an encoder's latents. Five minutes unless told otherwise.

    With --demos and no ENV, it imitates the recorded driver.
    """
    if env is None:
        return _imitate(minutes, **options)
    if "encoder" not in options:
        raise LatentpilotError("Name an --encoder, or let latentpilot run train one.")
    _refuse_skipped_stages(options["settings"], options)
    result = control.train_agent(env, minutes=minutes_left(minutes), **options)
    best = "" if result.best_return is None else f" Its best evaluation gave {figures([result.best_return])}."
    lines = [f"Trained for {result.env_steps:,} env steps.{best}", output.time_split(result.time_split)]
    following = output.resume_line() if result.interrupted else output.evaluate_line(result.agent, env)
    return Report(result, lines, following)


def _imitate(minutes: float | None, settings: Settings, **options: Any) -> Report:
    if "demos" not in options or "resume" in options:
        raise LatentpilotError("Name an ENV. Only imitating --demos needs none, and that takes no --resume.")
    if "steps" in options:
        settings.check("--steps", "imitation.steps", options["steps"])
    settings.keep_to("imitation", "env", "agent", "ae")
    settings.refuse("imitation plays no env", "workers", "agent.algo", "agent.her", "agent.steps", "agent.minutes")
    _refuse_skipped_stages(settings, options)
    options.setdefault("encoder", None)
    result = control.imitate(minutes=minutes_left(minutes), settings=settings, **options)
    ours, constant = figures(result.action_error, ", "), figures(result.constant_error, ", ")
    lines = [f"Held-out action error, by axis: {ours}. Always taking the usual action gives {constant}."]
    file = f"{result.agent.resolve().name}.onnx"
    return Report(result, lines, line("export", result.agent, "--dataset", options["demos"][0], "--out", file))


_TUNE = "A setting to try, as LOW..HIGH or a list of choices; repeatable."


@command(
    [
        o.out("DIR", "The folder to write. A cluster's nodes must all see it."),
        Option("--seeds", int, "Seeds behind each row of the table.", 3, min=1),
        Option("--trials", int, "Settings to try first.", 0, min=0),
        Option("--tune", list[str], _TUNE, metavar="KEY=VALUES", parse=partial(o.pairs, "--tune")),
        Option("--compare", str, "Some of latent,pixels,state,random.", metavar="LIST", parse=o.words),
        o.ADDRESS,
        Option("--cpus", int, "Cores for each run. Default: 1 with --steps, else 2.", min=1),
        replace(o.MINUTES, help="Wall-clock budget for each run."),
        replace(o.STEPS, help="Budget for each run, in the env's own steps."),
    ],
    [o.DATASET, o.ENCODER, o.FRAMES, *o.LEARNER],
    [Option("--episodes", int, "Fresh episodes that score each run.", 20, min=1)],
    [*o.ENV, *o.NEW_ENCODER, *o.TRAINING],
)
def sweep(env: o.Env, **options: Any) -> Report:
    """Run several seeds, search for settings, or compare latents with pixels, the state and random play."""
    _refuse_skipped_stages(options["settings"], options)
    result = control.sweep(env, **options)
    if result.table is None:
        return Report(result, [], output.resume_line())
    lines = [result.table.read_text("utf-8").replace("\\", ""), *(f"Failed: {error}" for error in result.errors)]
    encoder = options.get("encoder")
    encoders = map("=".join, encoder.items()) if isinstance(encoder, dict) else [encoder]
    given = {"--dataset": [options.get("dataset")], "--encoder": encoders, "--demos": options.get("demos", [])}
    given["--set"] = result.unset
    again = [word for flag, values in given.items() for value in values if value for word in (flag, value)]
    return Report(result, lines, result.config and line("run", env, "--config", result.config, *again))
