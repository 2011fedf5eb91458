"""Widgets for exploring a latent in a notebook."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from ...data.dataset.reader import Dataset
from ...data.errors import import_extra
from ...data.system.files import PathLike
from .markup import bar, png, table
from .sample import AnyEncoder, Latents, Sample, Subject

_FRAMES = 1000
_SLIDERS = 128
_LINES = 4
_STEPS = 500
_LEGEND_COLUMNS = 6


class Explorer:
    """Each method returns a widget; end a cell with the call to show it.

    It takes what `inspect_encoder` takes. With no decoder, the nearest frame stands in for the decoded image.
    """

    def __init__(
        self, encoder: AnyEncoder, dataset: Dataset | PathLike, *, key: str | None = None, device: str = "cpu"
    ) -> None:
        self._ui: Any = import_extra("ipywidgets", "notebook", "Exploring latents")
        self._subject = Subject(encoder, dataset, key, device)
        self._sample = Sample(self._subject, min(_FRAMES, self._subject.affordable_frames))
        self._effects = self._sample.effects()
        self._order, self._label = list(self._effects), self._subject.label
        self._drawn = "decoded" if self._subject.autoencoder else "nearest frame"

    def sliders(self, frame: int = 0) -> Any:
        """Pick a frame, and move its latent with one slider per dimension, those with most effect first."""
        pick, reset = self._frame_picker("frame", frame), self._ui.Button(description="Reset")
        original, decoded = self._picture("frame"), self._picture(self._drawn)
        latent, sliders = self._latent(pick.value), {dim: self._slider(dim) for dim in self._order[:_SLIDERS]}

        def move(change: Any, dim: int) -> None:
            # Loading a frame sets every slider, and the browser answers with each value rounded to a step.
            if abs(latent[dim] - change.new) > 0.6 * change.owner.step:
                latent[dim] = change.new
                _show(decoded, self._sample.draw(latent[None]))

        def load(*_: object) -> None:
            latent[:] = self._latent(pick.value)
            for dim, slider in sliders.items():
                value = float(latent[dim])
                slider.min, slider.max = min(slider.min, value), max(slider.max, value)
                slider.value = value
            _show(original, self._image(pick.value))
            _show(decoded, self._sample.draw(latent[None]))

        _watch(load, pick)
        reset.on_click(load)
        for dim, slider in sliders.items():
            slider.observe(lambda change, dim=dim: move(change, dim), "value")
        panel = self._ui.Box(list(sliders.values()), layout={"flex_flow": "row wrap", "max_height": "400px"})
        return self._ui.VBox([self._ui.HBox([pick, reset]), self._ui.HBox([original, decoded]), panel])

    def ranking(self, count: int = 12) -> Any:
        """The dimensions that change the image most as they cross their usual range."""
        most = max(*self._effects.values(), 1e-9)
        rows = [[self._label(dim), bar(effect / most, f"{effect:.3f}")] for dim, effect in self._effects.items()]
        return self._ui.HTML(table(["dimension", "change in the image"], rows[:count]))

    def blend(self, first: int = 0, second: int | None = None) -> Any:
        """Decode the points on the line between two frames' latents."""
        second = len(self._subject.dataset) // 2 if second is None else second
        picks = [self._frame_picker("from", first), self._frame_picker("to", second)]
        mix = self._ui.FloatSlider(0.5, min=0, max=1, step=0.02, description="blend")
        start, middle, end = map(self._picture, ("from", self._drawn, "to"))

        def update(*_: object) -> None:
            here, there = (self._latent(pick.value) for pick in picks)
            _show(start, self._image(picks[0].value))
            _show(middle, self._sample.draw((here + mix.value * (there - here))[None]))
            _show(end, self._image(picks[1].value))

        _watch(update, *picks, mix)
        return self._ui.VBox([*picks, mix, self._ui.HBox([start, middle, end])])

    def timeline(self, episode: int = 0) -> Any:
        """Plot chosen dimensions over one episode."""
        dataset = self._subject.dataset
        pick = self._ui.IntSlider(episode, max=dataset.episodes - 1, description="episode", continuous_update=False)
        options = [(self._label(dim), dim) for dim in self._order]
        chosen = self._ui.SelectMultiple(options=options, value=self._order[:_LINES], description="dimensions")
        chart = self._ui.Image(format="png", layout={"max_width": "900px"})

        def update(*_: object) -> None:
            frames = np.flatnonzero(dataset.episode == pick.value)
            frames = frames[:: 1 + len(frames) // _STEPS]
            latents = self._sample.standardise(self._subject.encode(frames))
            chart.value = png(_plot(frames - frames[0], {self._label(dim): latents[:, dim] for dim in chosen.value}))

        _watch(update, pick, chosen)
        return self._ui.VBox([self._ui.HBox([pick, chosen]), chart])

    def _latent(self, frame: int) -> Latents:
        return self._subject.encode(np.array([frame]))[0]

    def _image(self, frame: int) -> Tensor:
        return self._subject.images(np.array([frame]))

    def _frame_picker(self, name: str, frame: int) -> Any:
        return self._ui.IntSlider(frame, max=len(self._subject.dataset) - 1, description=name, continuous_update=False)

    def _slider(self, dim: int) -> Any:
        values = self._sample.latents[:, dim]
        margin = self._sample.std[dim] if self._sample.alive[dim] else 1.0
        low, high = float(values.min() - margin), float(values.max() + margin)
        return self._ui.FloatSlider(min=low, max=high, step=(high - low) / 200, description=self._label(dim))

    def _picture(self, caption: str) -> Any:
        image = self._ui.Image(format="png", width=256, layout={"border": "1px solid #8884"})
        return self._ui.VBox([image, self._ui.Label(caption)])


def _plot(steps: Any, lines: dict[str, Any]) -> Figure:
    """The legend goes below, and the figure grows with it."""
    figure = Figure((9, 4 + 0.22 * len(lines) / _LEGEND_COLUMNS), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="standard deviations")
    for number, (name, values) in enumerate(lines.items()):
        axes.plot(steps, values, ("-", "--", ":", "-.")[number // 10 % 4], label=name, linewidth=1.2)
    if lines:
        figure.legend(title="dimension", loc="outside lower center", ncols=_LEGEND_COLUMNS)
    return figure


def _show(picture: Any, images: Tensor) -> None:
    picture.children[0].value = png(images[0])


def _watch(update: Callable[..., None], *controls: Any) -> None:
    """Call `update` now, and whenever a control changes."""
    update()
    for control in controls:
        control.observe(update, "value")
