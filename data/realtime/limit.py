"""A real env's neutral action, and how fast its action may change."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..envs.actions import ActionMap
from ..envs.recipe import Recipe
from ..errors import LatentpilotError


def check_realtime(recipe: Recipe) -> None:
    """Refuse what is unsafe in real time, as far as that is known without building the env."""
    if recipe.neutral is None:
        raise LatentpilotError(
            f"Real time needs the action that leaves {recipe.id} safely at rest, and the middle of its range may not. "
            "Give it in the env's own units, as --neutral 0,0, or --neutral hold if repeating the last action stops it."
        )
    if recipe.hz is None or not math.isfinite(recipe.hz):
        raise LatentpilotError("Real time needs the number of control steps a second, such as --hz 20")
    if recipe.noops or recipe.atari:
        raise LatentpilotError("env.noops and env.atari take steps of their own, so they cannot be used in real time.")
    if recipe.neutral == "hold" and recipe.max_change is not None:
        need_home(recipe, "--max-change")


def need_home(recipe: Recipe, option: str) -> None:
    if recipe.neutral == "hold" and recipe.home is None:
        raise LatentpilotError(
            f"With --neutral hold, {option} needs an action to start from. Give the one that keeps {recipe.id} "
            "where a reset leaves it: --set env.home=[0,0]"
        )


def hands_off(actions: ActionMap) -> NDArray[np.float32]:
    """The choice that stands for the neutral action. Any that is not finite does."""
    return np.full(actions.axes, np.nan, np.float32)


class Limit:
    """Turns the choices that are wished for into those that may be applied, one decision at a time.

    `opening` is the env's action that is in force after a reset, if that is known, and `last` the latest choice.
    """

    def __init__(self, actions: ActionMap, recipe: Recipe) -> None:
        self._actions, self.holds = actions, recipe.neutral == "hold"
        name, values = ("env.home", recipe.home) if recipe.neutral == "hold" else ("--neutral", recipe.neutral)
        self.opening = None if values is None else _action(name, values, actions, recipe.id)
        self._dtype = np.int64 if actions.classes else np.float32
        first = np.zeros(actions.axes) if self.opening is None else actions.from_env(np.array([self.opening]))[0]
        self.last = self.first = first.astype(self._dtype)
        self.strain = None if recipe.max_change is None else _strain(recipe.max_change, actions, recipe.id)
        if self.strain is not None and not np.allclose(actions.to_env(first), self.opening, atol=1e-3):  # pyright: ignore[reportArgumentType]
            raise LatentpilotError(f"env.action_matrix cannot give {name}, so --max-change cannot start from there.")

    def reset(self) -> None:
        self.last = self.first

    def stop(self) -> None:
        """Note that the neutral action was taken. Stopping is never slowed down."""
        if not self.holds:
            self.reset()

    def __call__(self, choice: NDArray[Any]) -> NDArray[Any]:
        choice, actions = np.reshape(choice, -1), self._actions
        if not np.isfinite(choice).all():
            self.stop()
            return self.last
        choice = choice.clip(0, np.array(actions.classes) - 1) if actions.classes else choice.clip(-1, 1)
        if self.strain is not None:
            choice = approach(self.last, choice, self.strain, bool(actions.matrix))
        self.last = choice.astype(self._dtype)
        return self.last


def approach(last: Any, wish: Any, strain: Any, together: bool) -> Any:
    """Go as far towards a choice as is allowed, with arrays or with tensors.

    `change @ strain` is the share of its limit that each of the env's actions would use. Where an axis moves several
    of them, all axes are slowed `together`, so that the change keeps its direction.
    """
    change = wish - last
    excess = abs(change @ strain).clip(min=1)
    return last + change / (excess.max() if together else excess)


def _action(name: str, values: tuple[float, ...], actions: ActionMap, env: str) -> Any:
    if len(values) != len(actions.low):
        raise LatentpilotError(f"{name} has {len(values)} values, but an action of {env} has {len(actions.low)}.")
    given = np.array(values, actions.dtype if "float" in actions.dtype else float)
    if not ((given >= actions.low) & (given <= actions.high)).all() or (given[actions.whole] % 1).any():
        limits = zip(actions.whole, actions.low, actions.high, strict=True)
        ranges = ", ".join(f"{'whole numbers in ' * int(whole)}{low:g}..{high:g}" for whole, low, high in limits)
        raise LatentpilotError(f"{name} is not an action of {env}, which takes {ranges}.")
    return int(given[0]) if actions.kind == "discrete" else given.astype(actions.dtype).reshape(actions.shape)


def _strain(values: float | tuple[float, ...], actions: ActionMap, env: str) -> NDArray[np.float64]:
    if actions.classes:
        raise LatentpilotError(f"--max-change is for continuous actions, and those of {env} are discrete.")
    # A class has no halfway, so it changes at once.
    gradual, most = np.array(actions.types or [""] * len(actions.low)) != "class", np.full(len(actions.low), np.inf)
    if np.size(values) not in (1, gradual.sum()):
        raise LatentpilotError(f"--max-change takes one value, or {gradual.sum()} for the continuous actions of {env}.")
    most[gradual] = values
    if actions.matrix:
        return np.array(actions.matrix).T / most
    return np.diag((np.subtract(actions.high, actions.low) / 2 / most).repeat(actions.widths))
