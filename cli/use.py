"""The commands that try out an agent, an encoder or an env."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from .. import ae, control
from . import options as o
from . import output
from .declare import Option, command
from .output import Report

_NO_DRIFT = "There is no drift score, as the encoder has none. docs/export.md says how to add it."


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
