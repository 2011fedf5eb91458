"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import ae
from . import options as o
from .output import command, finish, reporting


def inspect(
    encoder: Annotated[Path, Argument(metavar="ENCODER", help="The encoder's .safetensors file.")],
    dataset: Annotated[Path, Argument(metavar="DATASET", help="Frames to try it on.")],
    out: Annotated[Path, Option(metavar="REPORT.html", help="The page to write.")],
    key: Annotated[str | None, Option(help="The camera, if there are several.")] = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Say in seconds whether an encoder is good, weak or bad, and write a page that shows why."""
    with reporting(as_json):
        result = ae.inspect_encoder(encoder, dataset, out, key=key, seed=seed, device=device, force=force)
    lines = [f"Verdict: {result.verdict}. {result.summary}"]
    if result.verdict == "good":
        agent = encoder.with_name(f"{encoder.stem}-agent")
        finish(
            result, as_json, lines, command("train-agent", result.env or "ENV", "--encoder", encoder, "--out", agent)
        )
    else:
        finish(result, as_json, [*lines, result.advice])
