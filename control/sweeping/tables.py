"""A sweep's results as CSV, Markdown and LaTeX. Whatever users named stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...data.system.progress import figure
from .plan import Outcome
from .summary import Row, describe

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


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
        words = (re.sub(r"^(?=[=+\-@\s])", "'", words or "") for words in (describe(each.job.changes), each.error))
        writer.writerow([each.job.name, each.job.seed, status, score, each.success_rate, *cost, *words])
    return text.getvalue()


def _interval(mean: float | None, half: float | None, show: Callable[[float], str] = figure) -> str:
    parts = " ± ".join(show(value) for value in (mean, half) if value is not None)
    return re.sub("^-", "−", parts) or "n/a"


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """The heading, then each row. The settings' column is there only if some differ."""
    table: list[list[Any]] = [["Run", "Seeds", "Return", "Success", "Minutes", "Settings"]]
    for row in rows:
        seeds = f"{row.seeds} ({row.failed} failed)" if row.failed else str(row.seeds)
        success, minutes = (
            _interval(row.success_rate, row.success_ci, "{:.1%}".format),
            _interval(row.minutes, row.minutes_ci),
        )
        table.append(
            [row.name, seeds, _interval(row.mean_return, row.return_ci), success, minutes, describe(row.changes)]
        )
    return table if any(row.changes for row in rows) else [line[:-1] for line in table]


def markdown(rows: Sequence[Row], caption: str) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))

    heading, *body = (f"| {' | '.join(map(escape, line))} |" for line in cells(rows))
    return "\n".join([heading, "|" + "---|" * len(cells(rows)[0]), *body, "", escape(caption), ""])


def latex(rows: Sequence[Row], caption: str) -> str:
    def escape(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    heading, *body = (" & ".join(map(escape, line)) + r" \\" for line in cells(rows))
    columns = "lrrrrp{0.3\\linewidth}" if any(row.changes for row in rows) else "lrrrr"
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{escape(caption)}}}", rf"\begin{{tabular}}{{{columns}}}"]
    return "\n".join([*lines, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])
