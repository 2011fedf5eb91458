"""The report: one HTML page that needs no other file, no network and no script."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from matplotlib.figure import Figure

from ...data.system.files import WRITER
from ..training.corrupt import Corrupt
from .markup import COLOURS, Html, bar, strip, table, tag
from .measures import MAX_VALUES, Measures, Readings, Thing, lights
from .probe import principal
from .sample import Sample
from .things import WINDOW
from .verdict import Finding, grade_thing

_SHOWN = 6
_BOX = WINDOW + 5
_TRAVERSED = 128
# More would push the verdict's reason off a telephone's first screen.
_OPEN_READINGS = 6
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232a; background: #fff; max-width: 1100px; margin: auto;
  padding: .6em .6em 4em; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 1.6em 0 .3em; border-bottom: 1px solid #d8dce0 } h3, p { margin: .5em 0 }
header { padding: .6em; border-left: 6px solid var(--grade); background: color-mix(in srgb, var(--grade) 11%, #fff) }
header h2 { margin: .5em 0 0; font-size: 1.1em; border: 0 } summary { cursor: pointer }
.about, figcaption { color: #59636e; font-size: .87em } code { display: block; padding: .4em; background: #fff }
table { border-collapse: collapse; width: 100% } td, th { padding: .1em .5em .1em 0; text-align: left }
th { overflow-wrap: normal } .strip { display: flex; gap: 3px } figure { flex: 1; min-width: 0; margin: 0 }
img { display: block; width: 100%; image-rendering: pixelated; outline: 1px solid #d8dce0 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 330px), 1fr)); gap: .5em 1.5em }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(100%, 450px), 1fr)) } .charts img { image-rendering: auto }
"""

Parts = Iterator[Html]


def render(sample: Sample, measures: Measures, findings: list[Finding], readings: Readings) -> str:
    subject, grade = sample.subject, findings[0].grade
    drawn = "rebuilt" if subject.autoencoder else "nearest"
    # Recorded values come first: they show what a task needs, where frames alone may blame a decoration.
    halves = [tag("div", *_readings(readings)), tag("div", *_findings(sample, findings, drawn))]
    banner = tag("h1", f"Verdict: {grade}"), _grid(halves if readings else halves[::-1], "wide")
    about = (
        f"{subject.name} ({measures.latent_dim} latents), on {len(sample):,} of the {len(subject.dataset):,} frames of "
        f'"{subject.key}" in {subject.dataset}: {subject.camera}, from a '
        f"{'fixed' if measures.fixed_camera else 'moving'} camera. The verdict comes from the frames alone."
    )
    sections = {
        "Reconstructions" if subject.autoencoder else "Nearest frames": _reconstructions(sample, measures, drawn),
        "Things that move": _things(sample, measures, drawn),
        "Denoising": _denoising(sample, drawn),
        "Sensitivity to light": _light(sample, measures, drawn),
        "Dead and redundant dimensions": _usage(sample, measures),
        "Map of the latents": _map(sample),
        "Traversals": _traversals(sample, measures),
    }
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{grade}: {subject.name}"),
        tag("style", Html(_STYLE)),
    )
    body = [tag("header", *banner, style=f"--grade: {COLOURS[grade]}"), tag("p", about, class_="about")]
    body += [tag("section", tag("h2", title), *parts) for title, parts in sections.items()]
    return f"<!doctype html><!-- {WRITER} -->" + tag("html", tag("head", *head), tag("body", *body), lang="en")


def _grid(cells: Iterable[Html], kind: str = "") -> Html:
    return tag("div", *cells, class_=f"grid {kind}")


def _readings(readings: Readings) -> Parts:
    def scored(rows: Mapping[str, Iterable[float]]) -> Html:
        bars = ([name, *("–" if math.isnan(s) else bar(s, f"{s:.2f}") for s in pair)] for name, pair in rows.items())
        return table(["", "from one frame", "with the next"], bars)

    yield tag("h2", "Actions, rewards and sensors")
    if not (every := {name: pair for values in readings.values() for name, pair in values.items()}):
        yield tag("p", "The dataset holds none that vary.")
        return
    means = {
        f"{column} (mean)" if len(values) > 1 else next(iter(values)): np.mean([*values.values()], 0)
        for column, values in list(readings.items())[:_OPEN_READINGS]
    }
    yield scored(every if len(every) <= _OPEN_READINGS else means)
    if len(every) > _OPEN_READINGS:
        yield tag("details", tag("summary", f"All {len(every)} values, at most {MAX_VALUES} of each"), scored(every))
    text = "R² from the latent: 1 is perfect, and 0 no better than the mean. Speeds and actions need the next frame."
    yield tag("p", text, class_="about")


def _findings(sample: Sample, findings: list[Finding], drawn: str) -> Parts:
    for finding in findings:
        yield tag("p", tag("b", finding.problem))
        if finding.thing:
            yield _show_thing(sample, finding.thing, 0.5, drawn)
        yield tag("p", finding.advice, tag("code", finding.command))


def _show_thing(sample: Sample, thing: Thing, when: float, drawn: str) -> Html:
    """A frame and its reconstruction with a box round the thing, and what is inside each box."""
    spot = int(when * len(thing.spots.row))
    pair = torch.cat(sample.compare(thing.spots.row[[spot]]))
    y, x = np.minimum(thing.spots.place[spot] - _BOX // 2, np.array(pair.shape[2:]) - _BOX).clip(0)
    boxed = pair[:, np.minimum([0, 1, 2], pair.shape[1] - 1)]
    box = boxed[..., y : y + _BOX, x : x + _BOX]
    inside = box.clone()
    box[:, :, [0, -1]] = box[..., [0, -1]] = torch.tensor([1.0, 0.0, 1.0]).view(3, 1, 1)
    return strip(["frame", drawn, "close-up", drawn], [*boxed, *inside])


def _reconstructions(sample: Sample, measures: Measures, drawn: str) -> Parts:
    text = f"PSNR {measures.psnr:.1f} dB; the mean image gives {measures.mean_image_psnr:.1f} dB."
    if measures.trained:
        text += f" On its own held-out frames it reached {measures.trained.val_psnr:.1f} dB."
    elif not sample.subject.autoencoder:
        text = f"There is no decoder, so each frame is shown with the other frame whose latent is nearest. {text}"
    if measures.layout is not None:
        text += f" A small network reads {measures.layout:.0%} of the frames' coarse layout from the latent."
    yield tag("p", text)
    typical = measures.ranked[(np.linspace(0.25, 0.75, _SHOWN) * len(measures.ranked)).astype(int)]
    for title, rows in (("Typical", typical), ("Worst", measures.ranked[::-1][:_SHOWN].copy())):
        images, shown = sample.compare(rows)
        triples = zip(images, shown, 3 * (shown - images).abs().amax(1, keepdim=True), strict=True)
        yield tag("h3", title)
        yield _grid(strip(["frame", drawn, "error × 3"], triple) for triple in triples)


def _things(sample: Sample, measures: Measures, drawn: str) -> Parts:
    text = (
        "PSNR hardly notices a small object, so each kind is scored by itself. It counts as kept if the decoder "
        "draws it, or a small network reads its place from the latent."
    )
    yield tag("p", text if measures.things else "No separate moving thing was found, as is usual for a moving camera.")
    for thing in measures.things:
        scores = {"seen in": thing.seen, "share drawn": thing.redrawn, "R² of its place": thing.located}
        text = "".join(f", {name} {score:.0%}" for name, score in scores.items() if score is not None)
        yield tag("p", bar(thing.kept, f"{thing.kept:.2f} kept", grade_thing(thing, measures)), text)
        yield _grid((_show_thing(sample, thing, when, drawn) for when in (0.25, 0.75)), "wide")


def _denoising(sample: Sample, drawn: str) -> Parts:
    rows, corrupt = sample.spread(_SHOWN), Corrupt(sample.subject.spec.kinds, 1.0)
    corrupted, latents = sample.subject.changed(sample.indices[rows], corrupt)
    yield tag(
        "p", "Frames under the corruptions that train-ae uses. The last of each three should look like the first."
    )
    triples = zip(sample.images(rows), corrupted, sample.draw(latents, rows), strict=True)
    yield _grid(strip(["clean", "corrupted", drawn], triple) for triple in triples)


def _light(sample: Sample, measures: Measures, drawn: str) -> Parts:
    text = (
        "How far the latent moves, in standard deviations, under changes that training never uses. "
        "Two unrelated frames are 1.4 apart."
    )
    yield tag("p", text if measures.light else "This camera has no colour channel, so light does not change it.")
    row, strips = measures.ranked[[len(measures.ranked) // 2]], []
    for name, change in lights(sample).items():
        image, latent = sample.subject.changed(sample.indices[row], change)
        captions = ["frame", f"{name}: {measures.light[name]:.2f}", drawn]
        strips.append(strip(captions, torch.cat([sample.images(row), image, sample.draw(latent, row)])))
    yield _grid(strips)


def _usage(sample: Sample, measures: Measures) -> Parts:
    label = sample.subject.label
    text = f"The {measures.latent_dim} dimensions vary like {measures.effective_dim:.1f} independent ones."
    yield tag("p", f"{text} Spare dimensions do no harm: a simple scene needs few.")
    dead = ", ".join(map(label, measures.dead))
    yield tag("p", tag("b", f"{len(measures.dead)} dead"), f" (they hardly vary): {dead or 'none'}.")
    repeats = ", ".join(f"{label(dim)} repeats {label(earlier)}" for dim, earlier in measures.redundant.items())
    yield tag("p", tag("b", f"{len(measures.redundant)} redundant"), f": {repeats or 'none'}.")


def _map(sample: Sample) -> Parts:
    yield tag("p", "Each dot is a frame. If episodes form separate islands, the latent holds what sets them apart.")
    points, charts = np.pad(principal(sample.standard, 2), ((0, 0), (0, 1))), []
    step = sample.indices - np.searchsorted(sample.subject.dataset.episode, sample.episode)
    for name, values, colours in (("episode", sample.episode, "turbo"), ("step", step, "viridis")):
        figure = Figure((5, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="first principal component", ylabel="second")
        figure.colorbar(axes.scatter(points[:, 0], points[:, 1], 8, values, cmap=colours, linewidths=0), label=name)
        charts.append(strip([f"by {name}"], [figure]))
    yield _grid(charts, "wide charts")


def _traversals(sample: Sample, measures: Measures) -> Parts:
    order, row = list(sample.effects())[:_TRAVERSED], int(measures.ranked[len(measures.ranked) // 2])
    text = "decoded around one frame" if sample.subject.autoencoder else "as frames that have those values"
    which = "Each dimension" if len(order) == measures.latent_dim else f"Each of {len(order)} dimensions"
    yield tag("p", f"{which} from low to high, {text}; those with most effect first. (x3) is keypoint 3's x.")
    yield _grid((strip([sample.subject.label(dim), *[""] * 4], sample.traverse(row, dim, 5)) for dim in order), "wide")
