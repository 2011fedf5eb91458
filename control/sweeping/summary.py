"""Means and confidence intervals over seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .cluster import need
from .plan import Outcome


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


def half_interval(values: ArrayLike) -> NDArray[Any]:
    """Student's, along the first axis, which needs two values or more."""
    values = np.asarray(values)
    return need("scipy.stats").t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / np.sqrt(len(values))


def _estimate(values: Sequence[float]) -> tuple[float | None, float | None]:
    return float(np.mean(values)) if values else None, float(half_interval(values)) if len(values) > 1 else None


def by_name(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    names = dict.fromkeys(outcome.job.name for outcome in outcomes)
    return {name: [outcome for outcome in outcomes if outcome.job.name == name] for name in names}


def summarise(outcomes: Sequence[Outcome]) -> list[Row]:
    # Some envs say is_success only when they succeed, so a run in which none did has no rate.
    rated, rows = any(outcome.success_rate is not None for outcome in outcomes), []
    for name, group in by_name(outcomes).items():
        scored = [outcome for outcome in group if outcome.mean_return is not None]
        returns = _estimate([outcome.mean_return or 0.0 for outcome in scored])
        success = _estimate([outcome.success_rate or 0.0 for outcome in scored if rated])
        minutes = _estimate([outcome.seconds / 60 for outcome in scored if outcome.seconds])
        rows.append(
            Row(name, group[0].job.changes, len(scored), len(group) - len(scored), *returns, *success, *minutes)
        )
    return rows


def best_of(rows: Sequence[Row]) -> Row | None:
    """Settings that failed on a seed come after all that did not."""
    scored = [row for row in rows if row.mean_return is not None]
    return max(scored, key=lambda row: (-row.failed, row.mean_return), default=None)


def describe(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in changes.items())
