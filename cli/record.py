"""The commands that make datasets."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from .. import control, data
from . import options as o
from .declare import Option, Settings, command
from .output import Report, line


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


def _train_ae_line(dataset: Path) -> str:
    folder = dataset if dataset.name not in ("", "..") else dataset.resolve()
    return line("train-ae", dataset, "--out", f"{folder}.safetensors")
