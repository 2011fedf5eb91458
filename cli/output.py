"""How a command ends: its result or its one error, as text or as JSON."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import typer

from ..data.errors import LatentpilotError

_STARTED = time.monotonic()
# Starting Python and tearing torch down again, which no clock inside the library sees.
_UNSEEN_SECONDS = 1.5
_INTERRUPTED = 130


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


def line(*words: object) -> str:
    """A command line that can be pasted, whatever the paths in it hold."""
    return shlex.join(["latentpilot", *map(str, words)])


def evaluate_line(agent: Path, env: str, *more: object) -> str:
    return line("evaluate", agent, *(["--env", env] if ":" in env else []), *more)


def train_agent_line(env: str | None, encoder: Path) -> str:
    return line("train-agent", env or "ENV", "--encoder", encoder, "--out", encoder.with_name(f"{encoder.stem}-agent"))


def resume_line(*more: object) -> str:
    """This very command, carried on."""
    return line(*(word for word in sys.argv[1:] if word not in ("--force", "--resume")), *more, "--resume")


def time_split(split: Any) -> str:
    parts = {"learner": split.learner, "encoder": split.encoder, "waiting for envs": split.waiting}
    parts["evaluations"] = split.evaluation
    shares = ", ".join(f"{name} {seconds / sum(parts.values()):.0%}" for name, seconds in parts.items())
    return (
        f"Time: {shares}. The envs used {split.env_cpu:.0f} s of CPU, and the cores were {split.cores_busy:.0%} busy."
    )


def figures(values: list[float], between: str = "") -> str:
    # Rich's progress bars, which that module imports, would slow `--help` and `info`.
    from ..data.system.progress import figure

    return between.join(map(figure, values))


def scores(result: Any) -> list[str]:
    if result.mean_return is None:
        return ["No evaluation episode had time to finish. Allow more time, or shorten them with --max-episode-steps."]
    lines = [f"Return {figures([result.mean_return, result.std_return], ' ± ')} over {len(result.returns)} episodes."]
    if result.cut_episodes:
        lines.append(f"Episodes that stalled or would not end, and were cut off: {result.cut_episodes}.")
    if result.success_rate is not None:
        lines.append(f"Success in {result.success_rate:.0%} of them.")
    if not result.uses_images:
        lines.append(
            "This agent's actions do not depend on its images: it acts the same whatever it sees. "
            "Check the env with latentpilot doctor and the encoder with latentpilot inspect, or train for longer."
        )
    return lines


@dataclass(frozen=True)
class Report:
    """What the library returned, the same in words, and the next command to run."""

    result: Any
    lines: list[str]
    following: str | None = None
    failed: bool = False

    def show(self, as_json: bool) -> None:
        fields = asdict(self.result) | {"seconds": round(time.monotonic() - _STARTED, 2)}
        print(json.dumps(fields, default=str) if as_json else "\n".join(self._text(fields)))
        if fields.get("interrupted") or self.failed:
            raise typer.Exit(1 if self.failed else _INTERRUPTED)

    def _text(self, fields: dict[str, Any]) -> Iterator[str]:
        if fields.get("interrupted"):
            yield "Stopped early; the work so far is kept."
        yield from self.lines
        if fields.get("timing"):
            steps, late, stalls = self.result.timing.steps, self.result.timing.late_steps, self.result.timing.stalls
            yield f"Real time: {late:,} of {steps:,} steps were late ({late / max(steps, 1):.2%}). Stalls: {stalls:,}."
        for name, path in fields.items():
            if isinstance(path, Path) and name != "folder":
                yield f"Wrote {name}: {path}"
        if self.following:
            yield f"Next: {self.following}"
