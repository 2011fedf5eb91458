"""The actions that an agent chooses from, and how they become the env's own."""

import copy
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from msgspec import field
from numpy.typing import NDArray

from ..errors import LatentpilotError
from ..system.stored import Record
from .recipe import Recipe

# Simulators write "no limit" as inf, as the largest float32, or as 1e10.
_UNBOUNDED = 1e9


class Part(Record, frozen=True, omit_defaults=True):
    """A nested action, or the part of one that its parent holds under `key`."""

    kind: Literal["dict", "tuple", "one_of", "text", "discrete", "array"]
    key: str | int = ""
    parts: tuple["Part", ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    characters: str = ""

    def build(self, values: Iterator[float]) -> Any:
        """Make this part from as many values as it needs."""
        if self.kind in ("dict", "tuple", "one_of"):
            built = {part.key: part.build(values) for part in self.parts}
            if self.kind == "one_of":
                return built[-1], built[built[-1]]
            return built if self.kind == "dict" else tuple(built.values())
        own = np.fromiter(values, float, int(np.prod(self.shape))).astype(self.dtype).reshape(self.shape)
        if self.kind == "text":
            # The class after the last character is a blank.
            return "".join(self.characters[index : index + 1] for index in own)
        return int(own) if self.kind == "discrete" else own


class ActionMap(Record, frozen=True, omit_defaults=True):
    """An env's action space, flattened. Agents choose floats in -1..1, or classes counted from 0.

    A nested action's values follow one another in its space's order. That is how datasets and exported files hold it.
    """

    kind: Literal["box", "discrete", "multi_discrete"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    # Never omitted, as a checkpoint knows its env's actions by their stored form.
    matrix: tuple[tuple[float, ...], ...] | None = field(default_factory=lambda: None)
    nesting: Part | None = None
    # Each value's dtype, or "class", in a nested action that is not all classes.
    types: tuple[str, ...] = ()

    @property
    def classes(self) -> list[int]:
        """The number of choices on each axis; empty for continuous actions."""
        return (
            [] if self.kind == "box" else [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]
        )

    @property
    def widths(self) -> NDArray[np.int64]:
        """The axes behind each value. Among floats, more than two classes get a score each, as they have no order."""
        counts = np.subtract(self.high, self.low).astype(np.int64) + 1
        return np.where(np.array(self.types or "") == "class", np.where(counts > 2, counts, 1), 1)

    @property
    def sources(self) -> NDArray[np.int64]:
        """Those axes, as (values, widest). A shorter row repeats its last."""
        widths = self.widths[:, None]
        return widths.cumsum(0) - widths + np.minimum(np.arange(widths.max()), widths - 1)

    @property
    def whole(self) -> NDArray[np.bool_]:
        """Which values are whole numbers."""
        return np.array(["float" not in dtype for dtype in self.types or [self.dtype] * len(self.low)])

    @property
    def axes(self) -> int:
        return len(self.matrix[0]) if self.matrix else int(self.widths.sum()) if self.types else len(self.low)

    @property
    def space(self) -> spaces.Space[Any]:
        """What the agent chooses from."""
        if self.kind == "box":
            return spaces.Box(-1, 1, (self.axes,), np.float32)
        return spaces.Discrete(self.classes[0]) if self.kind == "discrete" else spaces.MultiDiscrete(self.classes)

    def to_env(self, choice: NDArray[Any]) -> Any:
        """Map one choice of the agent to the values of the env's action. `nested` makes them fit any env."""
        choice = np.asarray(choice).reshape(-1)
        if self.kind == "discrete":
            return int(choice.item(0) + self.low[0])
        low, high = np.array(self.low), np.array(self.high)
        if self.kind == "multi_discrete":
            action = choice + low
        elif self.matrix:
            action = np.array(self.matrix) @ choice.clip(-1, 1)
        elif self.types:
            own = choice.astype(np.float64).clip(-1, 1)[self.sources]
            action = low + np.where(self.widths > 1, own.argmax(1), (own[:, 0] + 1) / 2 * (high - low))
        else:
            action = low + (choice.astype(np.float64).clip(-1, 1) + 1) / 2 * (high - low)
        if self.types or "float" not in self.dtype:
            action = np.where(self.whole, action.round(), action)
        return action.clip(low, high).astype(self.dtype).reshape(self.shape)

    def nested(self, values: Any) -> Any:
        """The action as the env's space holds it. It is a copy, as some envs scale theirs in place."""
        return self.nesting.build(iter(np.ravel(values))) if self.nesting else copy.copy(values)

    def from_env(self, actions: NDArray[Any]) -> NDArray[np.float32]:
        """The choices (n, axes) that come nearest to a batch of the values of the env's actions."""
        actions = np.reshape(actions, (len(actions), -1)).astype(float)
        low, high = np.array(self.low), np.array(self.high)
        classes = (actions.clip(low, high) - low).round()
        if self.kind != "box":
            return classes.astype(np.float32)
        if self.matrix is None:
            choices, widths = 2 * (actions - low) / np.where(high > low, high - low, 1) - 1, self.widths
            scores = np.where(classes.repeat(widths, 1) == np.concatenate(list(map(np.arange, widths))), 1, -1)
            choices = np.where(widths.repeat(widths) > 1, scores, choices.repeat(widths, 1))
        else:
            # An action at its limit may have been clipped there, so it counts only where nothing else does.
            weights = np.where((actions > low) & (actions < high), 1, 1e-4) * np.where(actions == 0, 1e-4, 1)
            weighted = np.array(self.matrix).T * weights[:, None]
            choices = (np.linalg.pinv(weighted @ np.array(self.matrix)) @ weighted @ actions[..., None])[..., 0]
        return choices.clip(-1, 1).astype(np.float32)


def map_actions(space: spaces.Space[Any], recipe: Recipe) -> ActionMap:
    values: list[tuple[float, float, str]] = []
    part = _flatten(space, "", values, recipe)
    if not values:
        raise LatentpilotError(f"{recipe.id} takes {space}, which leaves an agent nothing to choose.")
    low, high, types = zip(*values, strict=True)
    discrete, matrix = set(types) == {"class"}, recipe.action_matrix
    # One preset serves both variants of an env that takes continuous=false, as Gymnasium's own do.
    if discrete and (recipe.action_bound or (matrix and recipe.args.get("continuous", True))):
        name = "action_bound" if recipe.action_bound else "action_matrix"
        raise LatentpilotError(f"env.{name} is for continuous actions, and {recipe.id} takes {space}. Leave it out.")
    matrix = None if discrete else matrix
    if matrix and (len(matrix) != len(low) or len({len(row) for row in matrix}) != 1 or not matrix[0]):
        raise LatentpilotError(
            f"env.action_matrix needs {len(low)} rows of equal length, one per action of {recipe.id}."
        )
    if part.kind in ("array", "discrete"):
        kind = "discrete" if part.kind == "discrete" else "multi_discrete" if discrete else "box"
        return ActionMap(kind, part.shape, part.dtype, low, high, matrix)
    if not discrete:
        dtype = np.result_type(np.float32, *set(types) - {"class"}).name
        return ActionMap("box", (len(low),), dtype, low, high, matrix, part, types)
    kind, shape = ("discrete", ()) if len(low) == 1 else ("multi_discrete", (len(low),))
    return ActionMap(kind, shape, "int64", low, high, None, part)


def _flatten(space: Any, key: Any, values: list[tuple[float, float, str]], recipe: Recipe) -> Part:
    """Add the lowest, the highest and the type of each of a space's values to `values`."""
    if not isinstance(key, str | int):
        raise LatentpilotError(f"An action of {recipe.id} has the key {key!r}. Make it text or a whole number.")
    if isinstance(space, spaces.Dict):
        return Part("dict", key, tuple(_flatten(part, name, values, recipe) for name, part in space.items()))
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        # The class that chooses among the parts comes first.
        choice = [] if isinstance(space, spaces.Tuple) else [(-1, spaces.Discrete(len(space.spaces)))]
        parts = (_flatten(part, name, values, recipe) for name, part in (*choice, *enumerate(space.spaces)))
        return Part("one_of" if choice else "tuple", key, tuple(parts))
    if isinstance(space, spaces.Text):
        letters = "".join(sorted(space.character_set))
        values += [(0, len(letters) - (place < space.min_length), "class") for place in range(space.max_length)]
        return Part("text", key, shape=(space.max_length,), characters=letters)
    if isinstance(space, spaces.Box):
        kind, most = np.dtype(space.dtype).name, recipe.action_bound or np.inf
        low, high = space.low.astype(float).clip(min=-most), space.high.astype(float).clip(max=most)
        if np.abs([low, high]).max(initial=0) >= _UNBOUNDED:
            raise LatentpilotError(
                f"{recipe.id} has unbounded actions ({space}), so there is no range to explore. Give its action "
                "space finite limits, or name the largest action: --set env.action_bound=1"
            )
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        kind, low, high = "class", space.start, space.start + counts - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "class", np.zeros(space.shape), np.ones(space.shape)
    else:
        raise LatentpilotError(
            f"{recipe.id} takes {type(space).__name__} actions, which have no fixed size. Wrap it to take a Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )
    values += [(float(least), float(most), kind) for least, most in zip(np.ravel(low), np.ravel(high), strict=True)]
    form = "discrete" if isinstance(space, spaces.Discrete) else "array"
    return Part(form, key, shape=tuple(map(int, space.shape or ())), dtype=np.dtype(space.dtype).name)
