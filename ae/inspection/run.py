"""`latentpilot inspect`."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...data.dataset.reader import Dataset
from ...data.importers.opening import open_frames
from ...data.system.files import PathLike, atomic, check_file_free
from ...data.system.resources import usable_cores
from ..device import torch_threads
from .measures import Measures, read_columns
from .report import render
from .sample import AnyEncoder, Sample, Subject
from .verdict import Grade, judge

_FRAMES = 4000


@dataclass(frozen=True)
class Inspection:
    """docs/inspect.md describes each field."""

    verdict: Grade
    summary: str
    advice: str
    faults: list[str]
    report: Path | None
    env: str | None
    frames: int
    psnr: float
    mean_image_psnr: float
    layout: float | None
    kept: list[float]
    dead: list[int]
    redundant: list[int]
    light: dict[str, float]
    readings: dict[str, float]
    seconds: float


def inspect_encoder(
    encoder: AnyEncoder,
    dataset: Dataset | PathLike,
    out: PathLike | None = None,
    *,
    key: str | None = None,
    frames: int | None = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
) -> Inspection:
    """Judge an encoder on a sample of a dataset's frames and, given `out`, write the report there.

    `encoder` is an `Encoder`, its path, or anything that only encodes: a function from raw frames (n, H, W, C) to
    latents (n, latent_dim), or an object with such an `encode` method. `frames` sets the sample's size.
    """
    started, report = time.monotonic(), None if out is None else Path(out).expanduser()
    if report:
        check_file_free(report, force)
    opened = nullcontext(dataset) if isinstance(dataset, Dataset) else open_frames(Path(dataset).expanduser())
    with opened as dataset, torch_threads(min(torch.get_num_threads(), usable_cores())), torch.random.fork_rng([]):
        subject = Subject(encoder, dataset, key, device)
        torch.default_generator.manual_seed(seed)
        sample = Sample(subject, frames or min(_FRAMES, subject.affordable_frames), seed)
        measures = Measures(sample, seed)
        findings, readings = judge(subject, measures), read_columns(sample, seed)
        if report:
            with atomic(report) as temporary:
                # A path need not be valid Unicode.
                temporary.write_text(render(sample, measures, findings, readings), "utf-8", "replace")
    main = findings[0]
    best = ", ".join(f"{name} {np.nanmax([*values.values()], 1).mean():.2f}" for name, values in readings.items())
    return Inspection(
        verdict=main.grade,
        summary=f"R² from the latent: {best}. {main.problem}" if main.thing and readings else main.problem,
        advice=f"{main.advice}\n{main.command}",
        faults=[finding.name for finding in findings if finding.grade != "good"],
        report=report,
        env=dataset.recipe.id if dataset.recipe else None,
        frames=len(sample),
        psnr=measures.psnr,
        mean_image_psnr=measures.mean_image_psnr,
        layout=measures.layout,
        kept=[thing.kept for thing in measures.things],
        dead=measures.dead,
        redundant=list(measures.redundant),
        light=measures.light,
        readings={name: still for values in readings.values() for name, (still, _) in values.items()},
        seconds=time.monotonic() - started,
    )
