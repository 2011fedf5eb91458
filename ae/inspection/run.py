"""`latentpilot inspect`."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from ...data.dataset.reader import Dataset
from ...data.importers.opening import open_frames
from ...data.system.files import PathLike, atomic, check_file_free
from ...data.system.resources import keep_freed_memory, usable_cores
from ..device import torch_threads
from .measures import measure
from .readings import read_columns
from .report import render
from .sample import Sample
from .subject import AnyEncoder, Subject
from .verdict import Grade, judge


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
    started, report = time.monotonic(), None if out is None else Path(out)
    if report:
        check_file_free(report, force)
    if not isinstance(dataset, Dataset):
        with open_frames(dataset) as opened:
            return inspect_encoder(encoder, opened, out, key=key, frames=frames, seed=seed, device=device, force=force)
    keep_freed_memory()
    subject = Subject(encoder, dataset, key, device)
    with torch_threads(min(torch.get_num_threads(), usable_cores())), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        sample = Sample(subject, frames, seed)
        measures = measure(sample, seed)
        verdict, readings = judge(measures), read_columns(sample, seed)
        if report:
            with atomic(report) as temporary:
                # A path need not be valid Unicode.
                temporary.write_text(render(sample, measures, verdict, readings), "utf-8", "replace")
    return Inspection(
        verdict=verdict.grade,
        summary=verdict.summary,
        advice=verdict.advice,
        faults=[finding.name for finding in verdict.findings],
        report=report,
        env=subject.dataset.recipe.id if subject.dataset.recipe else None,
        frames=len(sample),
        psnr=measures.psnr,
        mean_image_psnr=measures.mean_image_psnr,
        layout=measures.layout,
        kept=[thing.kept for thing in measures.things],
        dead=measures.dead,
        redundant=list(measures.redundant),
        light=measures.light,
        readings={reading.name: reading.still for reading in readings},
        seconds=time.monotonic() - started,
    )
