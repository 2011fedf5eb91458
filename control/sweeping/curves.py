"""Learning curves over seeds, with their confidence bands."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ...data.system.files import atomic
from .plan import Outcome
from .summary import by_name, half_interval

_POINTS = 100


def draw_curves(path: Path, outcomes: Sequence[Outcome], env: str) -> None:
    """Each curve spans the steps that all its seeds have. Random play, which has none, is a level line."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, (name, group) in enumerate(by_name([o for o in outcomes if o.mean_return is not None]).items()):
        curves, colour = [np.array(outcome.curve).T for outcome in group if outcome.curve], f"C{number}"
        if not curves:
            axes.axhline(float(np.mean([o.mean_return or 0 for o in group])), color=colour, linestyle="--", label=name)
            continue
        steps = np.linspace(max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves), _POINTS)
        returns = np.array([np.interp(steps, *curve) for curve in curves])
        axes.plot(steps, mean := returns.mean(0), color=colour, label=name)
        if len(returns) > 1:
            half = half_interval(returns)
            axes.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.2, linewidth=0)
    axes.set(xlabel="env steps, recording included", ylabel="training return, with its 95% band")
    axes.set_xlim(left=0)
    # Matplotlib would put the scale, and an offset, in a corner.
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.set_title(env, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic(path) as temporary:
        figure.savefig(temporary, dpi=110)
