"""The actions that an agent chooses from, and how they become the env's own."""

from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..errors import LatentpilotError
from ..system.stored import Record
from .recipe import Recipe

# Simulators write "no limit" as inf, as the largest float32, or as 1e10.
_UNBOUNDED = 1e9


class ActionMap(Record, frozen=True):
    """An env's action space, flattened. Agents choose floats in -1..1, or classes counted from 0."""

    kind: Literal["box", "discrete", "multi_discrete"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    matrix: tuple[tuple[float, ...], ...] | None = None

    @property
    def classes(self) -> list[int]:
        """The number of choices on each axis; empty for continuous actions."""
        return (
            [] if self.kind == "box" else [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]
        )

    @property
    def axes(self) -> int:
        return len(self.matrix[0]) if self.matrix else len(self.low)

    @property
    def space(self) -> spaces.Space[Any]:
        """What the agent chooses from."""
        if self.kind == "box":
            return spaces.Box(-1, 1, (self.axes,), np.float32)
        return spaces.Discrete(self.classes[0]) if self.kind == "discrete" else spaces.MultiDiscrete(self.classes)

    def to_env(self, choice: NDArray[Any]) -> Any:
        """Map one choice of the agent to the env's action."""
        choice, low, high = np.reshape(choice, -1), np.array(self.low), np.array(self.high)
        if self.kind == "discrete":
            return int(choice[0] + low[0])
        if self.kind == "multi_discrete":
            action = choice + low
        else:
            choice = choice.astype(np.float64).clip(-1, 1)
            action = np.array(self.matrix) @ choice if self.matrix else low + (choice + 1) / 2 * (high - low)
        if np.dtype(self.dtype).kind != "f":
            action = action.round()
        return action.clip(low, high).astype(self.dtype).reshape(self.shape)

    def from_env(self, actions: NDArray[Any]) -> NDArray[np.float32]:
        """The choices (n, axes) that come nearest to a batch of the env's actions."""
        actions, low, high = (
            np.reshape(actions, (len(actions), -1)).astype(float),
            np.array(self.low),
            np.array(self.high),
        )
        if self.kind != "box":
            return (actions.clip(low, high) - low).round().astype(np.float32)
        if self.matrix is None:
            choices = 2 * (actions - low) / np.where(high > low, high - low, 1) - 1
        else:
            # An action at its limit may have been clipped there, so it counts only where nothing else does.
            weights = np.where((actions > low) & (actions < high), 1, 1e-4) * np.where(actions == 0, 1e-4, 1)
            weighted = np.array(self.matrix).T * weights[:, None]
            choices = (np.linalg.pinv(weighted @ np.array(self.matrix)) @ weighted @ actions[..., None])[..., 0]
        return choices.clip(-1, 1).astype(np.float32)


def map_actions(space: spaces.Space[Any], recipe: Recipe) -> ActionMap:
    if isinstance(space, spaces.Box):
        kind, low, high = "box", space.low.astype(np.float64), space.high.astype(np.float64)
        if recipe.action_bound:
            low, high = low.clip(min=-recipe.action_bound), high.clip(max=recipe.action_bound)
        if max(np.abs(low).max(), np.abs(high).max()) >= _UNBOUNDED:
            raise LatentpilotError(
                f"{recipe.id} has unbounded actions ({space}), so there is no range to explore. Give its action "
                "space finite limits, or name the largest action: --set env.action_bound=1"
            )
    elif isinstance(space, spaces.Discrete):
        kind, low, high = "discrete", space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "multi_discrete", np.zeros(space.shape), np.ones(space.shape)
    else:
        raise LatentpilotError(
            f"{recipe.id} takes {type(space).__name__} actions. Wrap it to take Box, Discrete, MultiDiscrete or "
            "MultiBinary ones."
        )
    low, high = (tuple(np.ravel(bound).astype(float).tolist()) for bound in (low, high))
    # A matrix describes continuous actions, so it does not apply to an env's discrete variant.
    matrix = recipe.action_matrix if kind == "box" else None
    if matrix and (len(matrix) != len(low) or len({len(row) for row in matrix}) != 1 or not matrix[0]):
        raise LatentpilotError(
            f"env.action_matrix needs {len(low)} rows of equal length, one per action of {recipe.id}."
        )
    return ActionMap(kind, tuple(space.shape or ()), np.dtype(space.dtype).name, low, high, matrix)
