"""The commands, in the order of `--help`. Each parses its options, calls the library once, and prints."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Typer

from .. import ae, control, data
from ..data.errors import LatentpilotError
from . import options as o
from . import output
from .declare import OnceOnly, Option, Settings, command
from .info import info
from .output import Report, figures, line, minutes_left

_TUNE = "A setting to try, as LOW..HIGH or a list of choices; repeatable."
_NO_DRIFT = "There is no drift score, as the encoder has none. docs/export.md says how to add it."


def _refuse_skipped_stages(settings: Settings, options: dict[str, Any]) -> None:
    if "dataset" in options or "encoder" in options:
        settings.refuse("no frames are recorded when you give --dataset or --encoder", "collect")
    # The pixels baseline crops and resizes as a new encoder would.
    if "encoder" in options and "pixels" not in options.get("compare", ()):
        settings.refuse("no encoder is trained when you give --encoder", "ae")


def _train_ae_line(dataset: Path) -> str:
    folder = dataset if dataset.name not in ("", "..") else dataset.resolve()
    return line("train-ae", dataset, "--out", f"{folder}.safetensors")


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
    [o.out("DATASET", "The folder to record into."), o.FRAMES],
    [
        Option("--agent", Path, "Play this agent instead of exploring at random."),
        Option("--teleop", bool, "Drive from the keyboard, in real time.", False, same_as="env.realtime"),
        replace(o.ENCODER, help="With --teleop, show its reconstruction."),
        Option("--append", bool, "Add to an existing dataset.", False),
    ],
    [o.ADDRESS, *o.ENV, *o.REAL_TIME, *o.PLAYING],
)
def collect(env: o.Env, *, settings: Settings, **options: Any) -> Report:
    """Record an env's frames into a dataset."""
    settings.keep_to("env", "collect")
    if "teleop" in options:
        settings.add("--teleop", "env.realtime", True)
    if options.get("device", "cpu") != "cpu" and "agent" not in options:
        raise LatentpilotError("--device would have no effect, as only an --agent computes. Leave it out.")
    result = control.collect(env, settings=settings, **options)
    lines = [f"Recorded {result.frames:,} frames in {result.episodes:,} episodes."]
    return Report(result, lines, _train_ae_line(result.dataset))


@command(
    [o.out("DATASET", "The folder to write.")],
    [Option("--size", str, "Resize every frame.", metavar="HxW", parse=partial(o.whole_numbers, "--size", "HxW", "x"))],
    [Option("--every", int, "Keep every Nth frame.", 1, metavar="N", min=1), o.FORCE, o.JSON],
)
def import_frames(
    source: Annotated[Path, Argument(help="Images, video, tubs, npz, HDF5, zarr, Minari or LeRobot; or a zip or tar.")],
    **options: Any,
) -> Report:
    """Turn recordings that you already have into a dataset."""
    result = data.import_frames(source, **options)
    lines = [f"Imported {result.frames:,} frames in {result.episodes:,} episodes."]
    if result.skipped:
        lines.append(f"Skipped {result.skipped:,} that could not be read:")
        lines += [f"  {name}" for name in result.skipped_files[:20]]
    return Report(result, lines, _train_ae_line(result.dataset))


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
    options["settings"].refuse("this command plays no env", "workers", "checks")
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


@command(
    [Option("--env", str, "Play this env. Needed for one from your own file or module.")],
    [Option("--episodes", int, "Episode i is reset with seed SEED + i.", 20, min=1), o.VIDEO],
    [o.ENV_ARG, o.TIME_LIMIT, o.WORKERS, *o.REAL_TIME, *o.PLAYING],
)
def evaluate(agent: Annotated[Path, Argument(metavar="AGENT", help="An agent's folder.")], **options: Any) -> Report:
    """Play fresh episodes with a trained agent and report its return."""
    options["settings"].keep_to("env")
    result = control.evaluate(agent, **options)
    env = " ".join([result.env, *(f"{key}={value}" for key, value in result.env_args.items())])
    limit = f"a time limit of {result.max_episode_steps:,} steps" if result.max_episode_steps else "no time limit"
    lines = [f"Env: {env}, with {limit}.", *output.scores(result)]
    if result.mean_drift is not None:
        lost = f"above its threshold of 1 in {result.lost_share:.1%} of frames"
        lines.append(f"Drift {result.mean_drift:.2f} on average, and {lost}.")
    elif result.returns:
        lines.append(_NO_DRIFT)
    watch = output.evaluate_line(agent, options.get("env", ""), "--episodes", 1, "--video", "episode.mp4")
    return Report(result, lines, None if "video" in options else watch)


@command(
    [
        o.out("FILE.onnx", "The file to write."),
        Option("--env", str, "Check in this env. Default: the agent's, unless it is your code."),
        replace(o.DATASET, help="Check on this dataset or recording."),
        Option("--hz", float, "Control steps a second, for the metadata. Default: the env's."),
    ],
    [o.ENV_ARG, o.SEED, *o.SETTINGS, o.FORCE, o.JSON],
)
def export(
    agent: Annotated[str, Argument(metavar="AGENT", help="An agent's folder, or an encoder to export alone.")],
    **options: Any,
) -> Report:
    """Write one ONNX file from raw frames to the env's actions, and check that it acts as the agent does."""
    options["settings"].keep_to("env")
    result = control.export(agent, **options)
    alone = result.max_action_error is None
    what, error = ("Latents", result.max_latent_error) if alone else ("Actions", result.max_action_error)
    checked = f"{result.checked_steps:,} steps of {' and '.join(result.checked_on)}"
    lines = [f"{what} agree within {error:.1e} over {checked}.", *[_NO_DRIFT] * (not result.has_drift)]
    if not alone and result.control_hz is None:
        lines.append("The control rate is not known. --hz notes it in the file.")
    return Report(result, lines)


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


@command(
    [o.out("REPORT.html", "The page to write."), Option("--key", str, "The camera, if there are several.")],
    [o.SEED, o.DEVICE, o.FORCE, o.JSON],
)
def inspect(
    encoder: Annotated[Path, Argument(metavar="ENCODER", help="The encoder's .safetensors file.")],
    dataset: Annotated[Path, Argument(metavar="DATASET", help="Frames to try it on.")],
    **options: Any,
) -> Report:
    """Say in seconds whether an encoder is good, weak or bad, and write a page that shows why."""
    result = ae.inspect_encoder(encoder, dataset, **options)
    verdict = f"Verdict: {result.verdict}. {result.summary}"
    if result.verdict == "good":
        return Report(result, [verdict], output.train_agent_line(result.env, encoder))
    return Report(result, [verdict, result.advice])


@command(
    [o.ENCODER, o.ENV_ARG, o.TIME_LIMIT, replace(o.WORKERS, help="Copies to start; one is played. Default: 1.")],
    [*o.INPUTS, *o.REAL_TIME, o.SEED, o.CPU, *o.SETTINGS, o.JSON],
)
def doctor(env: o.Env, **options: Any) -> Report:
    """Try an env for a few seconds, and name each fault with its fix. Exits with 1 if there is one.

    With --encoder, it also checks that live frames fit that encoder.
    """
    options["settings"].keep_to("env")
    result = control.doctor(env, **options)
    lines = [f"Fault ({fault.kind}): {fault.problem}\n  Fix: {fault.fix}" for fault in result.faults]
    lines = lines or [f"No faults found in {result.env_steps:,} env steps."]
    return Report(result, [*lines, *(f"Note: {note}" for note in result.notes)], failed=bool(result.faults))


app = Typer(
    help="Teach an agent to act from camera images: learn to see, then learn to act.",
    epilog="Example: latentpilot run Pendulum-v1 --minutes 3",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add(function: Callable[..., None], *examples: str) -> None:
    """The examples' first word is the command's name."""
    epilog = "\n\n".join(["Examples:", *(f"latentpilot {line}" for line in examples)])
    app.command(examples[0].split()[0], cls=OnceOnly, epilog=epilog)(function)


_add(run, "run Pendulum-v1 --minutes 3", "run my_env.py:Arm --max-episode-steps 200 --out arm --minutes 10")
_add(
    collect,
    "collect CarRacing-v3 --out frames --frames 8000",
    "collect CarRacing-v3 --out frames --agent agent --append",
)
_add(import_frames, "import ~/mycar/data --out tub", "import photos --out frames --size 120x160")
_add(
    train_ae,
    "train-ae frames --out encoder.safetensors",
    "train-ae tub --out tub.safetensors --crop 40,0,0,0 --minutes 0.5",
)
_add(
    train_agent,
    "train-agent CarRacing-v3 --encoder encoder.safetensors --out agent --minutes 15",
    "train-agent CartPole-v1 --encoder pole.safetensors --out pole --algo dqn --set dqn.gamma=0.99",
    "train-agent --demos ~/mycar/data --out pilot",
)
_add(evaluate, "evaluate agent --episodes 100", "evaluate agent --env my_env.py:Arm --video arm.mp4")
_add(export, "export agent --out agent.onnx", "export pilot --out pilot.onnx --dataset tub")
_add(
    sweep,
    "sweep Pendulum-v1 --out tuned --trials 12 --steps 40000",
    "sweep Pendulum-v1 --out table --compare latent,pixels,state,random --steps 40000",
)
_add(info, "info frames", "info agent --json")
_add(inspect, "inspect encoder.safetensors frames --out report.html")
_add(doctor, "doctor my_env.py:Arm", "doctor CarRacing-v3 --encoder encoder.safetensors")
