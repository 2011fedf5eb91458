"""The report: one HTML page that needs no other file, no network and no script."""

import math
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch

from ...data.system.files import WRITER
from ..training.corrupt import Corrupt
from ..training.loader import Indices
from . import dimensions
from .charts import latent_map
from .markup import Html, bar, embedded, png, strips, table, tag
from .measures import Measures, Thing, lights
from .readings import MAX_VALUES, Reading
from .sample import Sample
from .things import WINDOW
from .verdict import LIGHT_SHIFT, Verdict, grade_thing

_SHOWN = 8
_TRAVERSED = 128
_OPEN_READINGS = 12
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d232a; background: #fff; max-width: 1040px; margin: auto;
  padding: 1em 1em 4em; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 1.6em 0 .3em; border-bottom: 1px solid #d8dce0 } h3 { margin: .8em 0 .2em }
header { padding: 1em 1.3em; border-left: 10px solid; border-radius: 4px } header p { margin: .4em 0 }
.good { border-color: #2e8b57; background: #e8f5ed } .weak { border-color: #d08c00; background: #fdf4de }
.bad { border-color: #c0392b; background: #fbe9e7 } .about { color: #59636e }
section { overflow-x: auto } summary { cursor: pointer }
.strips { width: 100%; table-layout: fixed; border-spacing: 3px } .strips td:first-child { width: 6.5em }
.strips td { padding: 0 } .chart { max-width: 100% }
.frame, .detail { image-rendering: pixelated; outline: 1px solid #d8dce0 }
.frame { display: block; width: 100%; max-width: 220px } .detail { width: 48px; margin: 2px; vertical-align: middle }
.numbers { border-collapse: collapse; overflow-wrap: normal }
.numbers td, .numbers th { padding: .15em 1.4em .15em 0; text-align: left }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 460px), 1fr)); gap: 0 1.5em }
"""

Parts = Iterator[Html]


def render(sample: Sample, measures: Measures, verdict: Verdict, readings: list[Reading]) -> str:
    decodes = sample.subject.autoencoder is not None
    drawn = "rebuilt" if decodes else "nearest"
    sections = {
        "Reconstructions" if decodes else "Nearest frames": _reconstructions(sample, measures, drawn),
        "Things that move": _things(sample, measures, drawn),
        "Denoising": _denoising(sample, drawn),
        "Sensitivity to light": _light(sample, measures, drawn),
        "Dead and redundant dimensions": _usage(sample, measures),
        "Traversals": _traversals(sample, measures),
        "Map of the latents": _map(sample),
        "Actions, rewards and sensors": _readings(readings),
    }
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{verdict.grade}: {sample.subject.name}"),
        tag("style", Html(_STYLE)),
    )
    body = (tag("section", tag("h2", title), *parts) for title, parts in sections.items())
    return f"<!doctype html><!-- {WRITER} -->" + tag(
        "html", head, tag("body", *_top(sample, measures, verdict), *body), lang="en"
    )


def _top(sample: Sample, measures: Measures, verdict: Verdict) -> Parts:
    subject = sample.subject
    also = (tag("p", tag("b", "Also: "), f"{found.problem} {found.advice}") for found in verdict.findings[1:])
    yield tag(
        "header",
        tag("h1", f"Verdict: {verdict.grade}"),
        tag("p", verdict.summary),
        tag("p", tag("b", "What to do next: "), verdict.advice),
        *also,
        class_=verdict.grade,
    )
    yield tag(
        "p",
        f"{subject.name} ({measures.latent_dim} latents), on {len(sample):,} of the {len(subject.dataset):,} frames of "
        f'"{subject.key}" in {subject.dataset}: {subject.camera}, from a '
        f"{'fixed' if measures.fixed_camera else 'moving'} camera. The verdict comes from the frames alone.",
        class_="about",
    )


def _reconstructions(sample: Sample, measures: Measures, drawn: str) -> Parts:
    def compare(rows: Indices) -> Html:
        images, shown = sample.images(rows), sample.draw(sample.latents[rows], rows)
        error = 3 * (shown - images).abs().amax(1, keepdim=True)
        return strips([("frame", images), (drawn, shown), ("error × 3", error)])

    text = f"PSNR {measures.psnr:.1f} dB; the mean image gives {measures.mean_image_psnr:.1f} dB."
    if measures.trained:
        text += f" On its own held-out frames it reached {measures.trained.val_psnr:.1f} dB."
    elif not sample.subject.autoencoder:
        text = f"There is no decoder, so each frame is shown with the other frame whose latent is nearest. {text}"
    if measures.layout is not None:
        text += f" A small network reads {measures.layout:.0%} of the frames' coarse layout from the latent."
    yield tag("p", text)
    yield tag("h3", "Typical")
    yield compare(measures.ranked[(np.linspace(0.25, 0.75, _SHOWN) * len(measures.ranked)).astype(int)])
    yield tag("h3", "Worst")
    yield compare(measures.ranked[::-1][:_SHOWN].copy())


def _close_ups(images: torch.Tensor, thing: Thing) -> Html:
    side = 2 * WINDOW
    corners = np.maximum(np.minimum(thing.places - WINDOW, np.array(images.shape[2:]) - side), 0)
    crops = (image[:, y : y + side, x : x + side] for image, (y, x) in zip(images, corners, strict=True))
    return tag("span", *(embedded(png(crop), "close-up", "detail") for crop in crops))


def _score(value: float | None) -> object:
    return "–" if value is None or math.isnan(value) else bar(value, f"{value:.2f}")


def _things(sample: Sample, measures: Measures, drawn: str) -> Parts:
    if not measures.things:
        yield tag("p", "No separate moving thing was found. That is usual for a moving camera.")
        return
    yield tag(
        "p",
        "PSNR hardly notices a small object, so each kind is scored by itself. It counts as kept if the decoder "
        "draws it, or a small network reads its place from the latent.",
    )
    yield table(
        ["in the frame", drawn, "seen in", "share drawn", "place, R²", "kept"],
        (
            [
                _close_ups(sample.images(thing.rows), thing),
                _close_ups(sample.draw(sample.latents[thing.rows], thing.rows), thing),
                f"{thing.seen:.0%}",
                *("–" if value is None else f"{value:.2f}" for value in (thing.redrawn, thing.located)),
                bar(thing.kept, f"{thing.kept:.2f}", grade_thing(thing, measures)),
            ]
            for thing in measures.things
        ),
    )


def _denoising(sample: Sample, drawn: str) -> Parts:
    rows, corrupt = sample.spread(_SHOWN), Corrupt(sample.subject.spec.kinds, 1.0)
    corrupted, latents = sample.subject.show_change(sample.indices[rows], corrupt)
    yield tag("p", "Frames under the corruptions that train-ae uses. The last row should look like the first.")
    yield strips([("clean", sample.images(rows)), ("corrupted", corrupted), (drawn, sample.draw(latents, rows))])


def _light(sample: Sample, measures: Measures, drawn: str) -> Parts:
    if not measures.light:
        yield tag("p", "This camera has no colour channel, so light does not change it.")
        return
    yield tag(
        "p",
        "How far the latent moves, in standard deviations, under changes that training never uses. "
        "Two unrelated frames are 1.4 apart.",
    )
    row = measures.ranked[[len(measures.ranked) // 2]]
    shown = [sample.subject.show_change(sample.indices[row], change) for change in lights(sample).values()]
    latents = np.concatenate([sample.latents[row], *(latent for _, latent in shown)])
    pictures = strips(
        [
            ("frame", torch.cat([sample.images(row), *(image for image, _ in shown)])),
            (drawn, sample.draw(latents, row.repeat(len(latents)))),
        ]
    )
    shifts = (
        [name, bar(shift / LIGHT_SHIFT, f"{shift:.2f}", "weak" if shift > LIGHT_SHIFT else "plain")]
        for name, shift in measures.light.items()
    )
    caption = tag("p", f"From the left: unchanged, {', '.join(measures.light)}.", class_="about")
    yield tag("div", tag("div", pictures, caption), tag("div", table(["change", "shift"], shifts)), class_="columns")


def _usage(sample: Sample, measures: Measures) -> Parts:
    dead = ", ".join(dimensions.label(sample, dim) for dim in measures.dead)
    pairs = ((dimensions.label(sample, dim) for dim in pair) for pair in measures.redundant.items())
    yield tag(
        "p",
        f"The {measures.latent_dim} dimensions vary like {measures.effective_dim:.1f} independent ones. "
        "Spare dimensions do no harm: a simple scene needs few.",
    )
    yield tag("p", tag("b", f"{len(measures.dead)} dead"), f" (they hardly vary): {dead or 'none'}.")
    repeats = ", ".join(f"{dim} repeats {earlier}" for dim, earlier in pairs)
    yield tag("p", tag("b", f"{len(measures.redundant)} redundant"), f": {repeats or 'none'}.")


def _traversals(sample: Sample, measures: Measures) -> Parts:
    order = dimensions.ranked(dimensions.effects(sample))[:_TRAVERSED]
    row = int(measures.ranked[len(measures.ranked) // 2])
    text = "decoded around one frame" if sample.subject.autoencoder else "as frames that have those values"
    which = "Each dimension" if len(order) == measures.latent_dim else f"Each of {len(order)} dimensions"
    yield tag("p", f"{which} from low to high, {text}; those with most effect first. (x3) is keypoint 3's x.")
    rows = (strips([(dimensions.label(sample, dim), dimensions.traverse(sample, row, dim, 5))]) for dim in order)
    yield tag("div", *rows, class_="columns")


def _map(sample: Sample) -> Parts:
    yield tag("p", "Each dot is a frame. If episodes form separate islands, the latent holds what sets them apart.")
    yield embedded(latent_map(sample), "map of the latents", "chart")


def _readings(readings: list[Reading]) -> Parts:
    if not readings:
        yield tag("p", "The dataset holds no actions, rewards or sensors that vary.")
        return
    yield tag(
        "p",
        "R² of a small network on held-out frames: 1 is perfect, and 0 no better than the mean. Speeds and actions "
        f"show only with the next frame, and some values never show. At most {MAX_VALUES} values of each are read.",
    )
    for column, group in groupby(readings, lambda reading: reading.column):
        rows = [[reading.name, _score(reading.still), _score(reading.moving)] for reading in group]
        shown = {"open": ""} if len(rows) <= _OPEN_READINGS else {}
        scores = table(["", "from one frame", "with the next"], rows)
        yield tag("details", tag("summary", tag("b", column), f" ({len(rows)})"), scores, **shown)
