"""A sweep's results over seeds, as tables, curves and a config file. Whatever users named stays text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from matplotlib.figure import Figure

from ...data.envs.recipe import Recipe
from ...data.system.files import atomic
from ...data.system.progress import figure
from ..config.settings import Settings
from .cluster import need
from .plan import Outcome

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}
_MARKDOWN = {mark: f"\\{mark}" for mark in "\\`*_[]<>|&~$#"}
_CURVE_POINTS = 100


@dataclass(frozen=True)
class Row:
    """One arm or one choice of settings, over the `seeds` that finished. Each `_ci` is half of a 95% interval."""

    name: str
    changes: dict[str, Any]
    seeds: int
    failed: int
    mean_return: float | None
    return_ci: float | None
    success_rate: float | None
    success_ci: float | None
    minutes: float | None
    minutes_ci: float | None


def _half_interval(values: Any) -> Any:
    """Student's, along the first axis, which needs two values or more."""
    return need("scipy.stats").t.ppf(0.975, len(values) - 1) * np.std(values, 0, ddof=1) / np.sqrt(len(values))


def _estimate(values: Sequence[float]) -> tuple[float | None, float | None]:
    return float(np.mean(values)) if values else None, float(_half_interval(values)) if len(values) > 1 else None


def _by_name(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    names = dict.fromkeys(outcome.job.name for outcome in outcomes)
    return {name: [outcome for outcome in outcomes if outcome.job.name == name] for name in names}


def summarise(outcomes: Sequence[Outcome]) -> list[Row]:
    # Some envs say is_success only when they succeed, so a run in which none did has no rate.
    rated, rows = any(outcome.success_rate is not None for outcome in outcomes), []
    for name, group in _by_name(outcomes).items():
        scored = [outcome for outcome in group if outcome.mean_return is not None]
        returns = _estimate([outcome.mean_return or 0.0 for outcome in scored])
        success = _estimate([outcome.success_rate or 0.0 for outcome in scored if rated])
        minutes = _estimate([outcome.seconds / 60 for outcome in scored if outcome.seconds])
        failed = len(group) - len(scored)
        rows.append(Row(name, group[0].job.changes, len(scored), failed, *returns, *success, *minutes))
    return rows


def best_of(rows: Sequence[Row]) -> Row | None:
    """Settings that failed on a seed come after all that did not."""
    scored = [row for row in rows if row.mean_return is not None]
    return max(scored, key=lambda row: (-row.failed, row.mean_return), default=None)


def _describe(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in changes.items())


def runs_csv(outcomes: Sequence[Outcome]) -> str:
    """One line for each run. A trial that was stopped early has only its best return until then."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["name", "seed", "status", "return", "success", "env_steps", "minutes", "settings", "error"])
    for each in outcomes:
        finished = each.mean_return is not None
        status = "finished" if finished else "failed" if each.error else "stopped early"
        score = each.mean_return if finished or each.error else max(each.interim.values(), default=None)
        cost = (each.env_steps, round(each.seconds / 60, 3)) if finished else (None, None)
        words = (re.sub(r"^(?=[=+\-@\s])", "'", words or "") for words in (_describe(each.job.changes), each.error))
        writer.writerow([each.job.name, each.job.seed, status, score, each.success_rate, *cost, *words])
    return text.getvalue()


def _interval(mean: float | None, half: float | None, show: Callable[[float], str] = figure) -> str:
    parts = " ± ".join(show(value) for value in (mean, half) if value is not None)
    return re.sub("^-", "−", parts) or "n/a"


def _escape(text: str, marks: dict[str, str]) -> str:
    return " ".join(text.split()).translate(str.maketrans(marks))


def _cells(rows: Sequence[Row], marks: dict[str, str]) -> list[list[str]]:
    """The heading, then each row. The settings' column is there only if some differ."""
    table = [["Run", "Seeds", "Return", "Success", "Minutes", "Settings"]]
    for row in rows:
        seeds = f"{row.seeds} ({row.failed} failed)" if row.failed else str(row.seeds)
        returns, minutes = _interval(row.mean_return, row.return_ci), _interval(row.minutes, row.minutes_ci)
        success = _interval(row.success_rate, row.success_ci, "{:.1%}".format)
        table.append([row.name, seeds, returns, success, minutes, _describe(row.changes)])
    end = None if any(row.changes for row in rows) else -1
    return [[_escape(cell, marks) for cell in line[:end]] for line in table]


def markdown(rows: Sequence[Row], caption: str) -> str:
    heading, *body = (f"| {' | '.join(line)} |" for line in _cells(rows, _MARKDOWN))
    return "\n".join([heading, re.sub(r"[^|]+", "---", heading), *body, "", _escape(caption, _MARKDOWN), ""])


def latex(rows: Sequence[Row], caption: str) -> str:
    heading, *body = (" & ".join(line) + r" \\" for line in _cells(rows, _LATEX))
    columns, caption = "lrrrr" + r"p{0.3\linewidth}" * any(row.changes for row in rows), _escape(caption, _LATEX)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    return "\n".join([*lines, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def draw_curves(path: Path, outcomes: Sequence[Outcome], env: str) -> None:
    """Each curve spans the steps that all its seeds have. Random play, which has none, is a level line."""
    page = Figure(figsize=(7, 4), layout="constrained")
    axes = page.subplots()
    for number, (name, group) in enumerate(_by_name([o for o in outcomes if o.mean_return is not None]).items()):
        curves, colour = [np.array(outcome.curve).T for outcome in group if outcome.curve], f"C{number}"
        if not curves:
            axes.axhline(float(np.mean([o.mean_return or 0 for o in group])), color=colour, linestyle="--", label=name)
            continue
        steps = np.linspace(max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves), _CURVE_POINTS)
        returns = np.array([np.interp(steps, *curve) for curve in curves])
        axes.plot(steps, mean := returns.mean(0), color=colour, label=name)
        if len(returns) > 1:
            half = _half_interval(returns)
            axes.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.2, linewidth=0)
    axes.set(xlabel="env steps, recording included", ylabel="training return, with its 95% band", xlim=(0, None))
    # With an offset, a tick would not be the return itself.
    axes.ticklabel_format(axis="y", useOffset=False, useMathText=True)
    axes.set_title(env, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic(path) as temporary:
        page.savefig(temporary, dpi=110)


def config_for(settings: Settings) -> tuple[str, list[str]]:
    """TOML with all that differs from the defaults, and the `--set` values for what is None, which TOML lacks."""
    ours, usual = (msgspec.to_builtins(each) for each in (settings, Settings(Recipe(settings.env.id))))
    unset: list[str] = []
    text = need("tomli_w").dumps(_differences(ours, usual, "", unset) | {"preset": False})
    return "".join(f"# Also give --set {name!r}\n" for name in unset) + text, unset


def _differences(ours: Mapping[str, Any], usual: Mapping[str, Any], prefix: str, unset: list[str]) -> dict[str, Any]:
    found = {}
    for name, value in ours.items():
        if name in usual and value == usual[name]:
            continue
        if value is None:
            unset.append(f"{prefix}{name}=none")
        elif isinstance(value, Mapping):
            found[name] = _differences(value, usual.get(name, {}), f"{prefix}{name}.", unset)
        else:
            found[name] = value
    return found
