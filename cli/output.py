"""How a command ends: its result or its one error, as text or as JSON."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from ..data.errors import LatentpilotError

_STARTED = time.monotonic()
# Starting Python and tearing torch down again, which no clock inside the library sees.
_UNSEEN_SECONDS = 1.5
_INTERRUPTED = 130
NO_DRIFT = "There is no drift score, as the encoder has none. docs/export.md says how to add it."


def minutes_left(minutes: float | None) -> float | None:
    """What start-up has left of `--minutes`. Call it after the library has been imported."""
    if minutes is None or minutes <= 0:
        return minutes
    return max(minutes - (time.monotonic() - _STARTED + _UNSEEN_SECONDS) / 60, 1e-3)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Turn what a user can mend into one message and an exit code, and keep standard output for the result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (LatentpilotError, OSError, KeyboardInterrupt) as error:
        stopped = isinstance(error, KeyboardInterrupt)
        message = "Interrupted." if stopped else str(error)
        if isinstance(error, OSError) and error.strerror and error.filename:
            message = f"{error.filename}: {error.strerror}."
        print(f"error: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message}))
        raise typer.Exit(_INTERRUPTED if stopped else 1) from None


def command(*words: object) -> str:
    """A command line that can be pasted, whatever the paths in it hold."""
    return shlex.join(["latentpilot", *map(str, words)])


def evaluate_command(agent: Path, env: str, *more: object) -> str:
    return command("evaluate", agent, *(["--env", env] if ":" in env else []), *more)


def resume_command(*more: object) -> str:
    """This very command, carried on."""
    return command(*(word for word in sys.argv[1:] if word not in ("--force", "--resume")), *more, "--resume")


def time_split(split: Any) -> str:
    parts = {"learner": split.learner, "encoder": split.encoder, "waiting for envs": split.waiting}
    parts["evaluations"] = split.evaluation
    shares = ", ".join(f"{name} {seconds / sum(parts.values()):.0%}" for name, seconds in parts.items())
    return (
        f"Time: {shares}. The envs used {split.env_cpu:.0f} s of CPU, and the cores were {split.cores_busy:.0%} busy."
    )


def imitation_errors(result: Any) -> list[str]:
    ours, constant = (", ".join(f"{x:.3f}" for x in errors) for errors in (result.action_error, result.constant_error))
    return [f"Held-out action error, by axis: {ours}. Always taking the usual action gives {constant}."]


def scores(result: Any) -> list[str]:
    if result.mean_return is None:
        return ["No evaluation episode had time to finish. Allow more time, or shorten them with --max-episode-steps."]
    lines = [f"Return {result.mean_return:.1f} ± {result.std_return:.1f} over {len(result.returns)} episodes."]
    if result.success_rate is not None:
        lines.append(f"Success in {result.success_rate:.0%} of them.")
    if not result.uses_images:
        lines.append(
            "This agent's actions do not depend on its images: it acts the same whatever it sees. "
            "Check the env with latentpilot doctor and the encoder with latentpilot inspect, or train for longer."
        )
    return lines


def drift(result: Any) -> str:
    if result.mean_drift is None:
        return NO_DRIFT
    return (
        f"Drift {result.mean_drift:.2f} on average, and above its threshold of 1 in {result.lost_share:.1%} of frames."
    )


def _lateness(timing: Any) -> str:
    steps, late_steps, stalls = timing.steps, timing.late_steps, timing.stalls
    share = late_steps / max(steps, 1)
    return f"Real time: {late_steps:,} of {steps:,} steps were late ({share:.2%}). Stalls: {stalls:,}."


def finish(result: Any, as_json: bool, lines: list[str], following: str | None = None) -> None:
    """Print the result: `lines`, every path in it, and the next command to run."""
    fields = asdict(result) | {"seconds": round(time.monotonic() - _STARTED, 2)}
    if as_json:
        print(json.dumps(fields, default=str))
    else:
        stopped = ["Stopped early; the work so far is kept."] if fields.get("interrupted") else []
        timing = [_lateness(result.timing)] if fields.get("timing") else []
        wrote = [
            f"Wrote {name}: {path}" for name, path in fields.items() if isinstance(path, Path) and name != "folder"
        ]
        print(*stopped, *lines, *timing, *wrote, *([f"Next: {following}"] if following else []), sep="\n")
    if fields.get("interrupted"):
        raise typer.Exit(_INTERRUPTED)
