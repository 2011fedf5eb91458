"""The settings that a search tries."""

from collections.abc import Mapping
from typing import Any

from ...data.errors import LatentpilotError
from ..config.settings import Algo, section_name
from .cluster import need
from .plan import Plan

_COMMON = {"learning_rate": "3e-4..3e-3", "gamma": [0.9, 0.95, 0.98, 0.99]}
_ON_POLICY = {"gae_lambda": "0.8..0.98", "entropy_weight": "1e-4..3e-2"}
_OFF_POLICY = {"n_steps": [1, 3, 5], "tau": "3e-3..3e-2"}
# Trials are compared at the same points of the same budget.
_FIXED = "env.id", "agent.steps", "agent.minutes", "agent.evaluations"


def usual_space(algo: Algo) -> dict[str, Any]:
    """Settings of the learner alone, so that all trials share one encoder."""
    section = section_name(algo)
    own = _ON_POLICY if section in ("ppo", "a2c") else _OFF_POLICY
    return {f"{section}.{name}": values for name, values in (_COMMON | own).items()}


def distributions(plan: Plan) -> dict[str, Any]:
    """Optuna's form of the space, once every choice and both ends of every range have proved to be valid settings.

    A choice is drawn by its position, as Optuna cannot hold a list.
    """
    optuna, found = need("optuna.distributions"), {}
    for name, values in plan.space.items():
        if name in _FIXED or name.startswith("env.realtime"):
            raise LatentpilotError(f"{name} must be the same in every trial, so it cannot be tuned.")
        if isinstance(values, list) and values:
            found[name] = optuna.CategoricalDistribution(range(len(values)))
        else:
            values = low, high = _ends(name, values)
            kind = optuna.IntDistribution if isinstance(low, int) else optuna.FloatDistribution
            found[name] = kind(low, high, log=low > 0 and high >= 9.99 * low)
        for value in values:
            plan.settings_with({name: value})
    return found


def _ends(name: str, text: Any) -> tuple[Any, Any]:
    for number in (int, float):
        try:
            low, high = map(number, str(text).split(".."))
        except ValueError:
            continue
        if float("-inf") < low < high < float("inf"):
            return low, high
    raise LatentpilotError(f"--tune {name} takes a range as LOW..HIGH, or choices as [A,B,C], not {text!r}.")


def to_changes(space: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Four digits are plenty, and leave a config that people can read."""
    values = {name: each[point[name]] if isinstance(each, list) else point[name] for name, each in space.items()}
    return {
        name: float(f"{value:.4g}") if isinstance(value, float) and not isinstance(space[name], list) else value
        for name, value in values.items()
    }


def to_point(space: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: each.index(changes[name]) if isinstance(each, list) else changes[name] for name, each in space.items()
    }
