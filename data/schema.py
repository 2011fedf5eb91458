"""The parts of an observation, their order and their roles."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray

from .errors import LatentpilotError
from .spec import FrameSpec
from .system.stored import Natural, Positive, Record

Observation = dict[str, NDArray[Any]]
IMAGE = "image"
STATE = "state"
RENDER = "render"
INFO = "info/"
ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
GOALS = ACHIEVED, DESIRED


class Sensor(Record, frozen=True):
    """A part that is not an image: `size` numbers, or one of `size` classes counted from `first_class`."""

    size: Natural
    first_class: int | None = None
    # Numbers are standardised with these, once they have been measured.
    mean: tuple[float, ...] | None = None
    std: tuple[Positive, ...] | None = None

    @property
    def space(self) -> spaces.Space[Any]:
        if self.first_class is None:
            return spaces.Box(-np.inf, np.inf, (self.size,))
        return spaces.Discrete(self.size, start=self.first_class)

    @property
    def dtype(self) -> str:
        """float32, unless that would lose its changes beside its offset."""
        return "float64" if self.mean and self.std and np.abs(np.divide(self.mean, self.std)).max() > 1e5 else "float32"


class Schema(Record, frozen=True):
    """What the agent observes. If `rendered`, one camera is the env's rendered frame.

    With `goals`, the achieved and the desired goal are kept apart from the rest, so that they can be exchanged.
    """

    cameras: dict[str, FrameSpec]
    sensors: dict[str, Sensor]
    rendered: bool = False
    goals: bool = False
    # Whether the policy is also told how far apart the goals are.
    goal_gap: bool = False

    @property
    def keys(self) -> list[str]:
        return [*self.cameras, *self.sensors]

    @property
    def render_key(self) -> str | None:
        return (RENDER if RENDER in self.cameras else IMAGE) if self.rendered else None

    def unmeasured(self) -> "Schema":
        """As an env describes itself."""
        return replace(self, sensors={key: Sensor(s.size, s.first_class) for key, s in self.sensors.items()})

    def select(self, observation: Any, info: Mapping[str, Any] | None = None, frame: Any = None) -> Observation:
        """Pick the agent's inputs, by flat key, from an observation or a batch of them."""
        keys = self.keys
        found = dict(leaves(observation, IMAGE, keys))
        if not isinstance(observation, Mapping):
            found[STATE] = observation
        if self.render_key and frame is not None:
            found[self.render_key] = frame
        elif self.rendered and len(keys) > 1:
            raise LatentpilotError("This agent also sees the rendered frame. Pass frame=env.render() as well.")
        if info is not None and any(key.startswith(INFO) for key in keys):
            found = self._blank_info() | dict(leaves({"info": info}, "", keys)) | found
        if missing := [key for key in keys if key not in found]:
            advice = " Pass the env's info as well." if missing[0].startswith(INFO) else ""
            raise LatentpilotError(f"The observation lacks {', '.join(missing)}; it has {', '.join(found)}.{advice}")
        return {key: self._as_array(key, found[key], info is not None) for key in keys}

    def _as_array(self, key: str, value: Any, single: bool) -> NDArray[Any]:
        # Nothing declares the type of a value in info, so it may be an int at one step and a float at the next.
        loose = single and key in self.sensors and key.startswith(INFO)
        return np.ravel(value).astype(float) if loose else np.asarray(value)

    def _blank_info(self) -> Observation:
        """Many envs fill in `info` only from the first step on."""
        blanks = {key: np.zeros(sensor.size) for key, sensor in self.sensors.items()}
        blanks |= {key: np.zeros(spec.shape, spec.dtype) for key, spec in self.cameras.items()}
        return {key: blank for key, blank in blanks.items() if key.startswith(INFO)}


def checksum(observation: Observation) -> int:
    total = 0
    for value in observation.values():
        total = zlib.crc32(np.ascontiguousarray(value).data, total)
    return total


def leaves(tree: Any, bare: str, keys: Collection[str] | None = None) -> Iterable[tuple[str, Any]]:
    """The parts of a nested observation or space. Keys join with "/", and one with no nesting is named `bare`.

    A list or a tuple may be a `Tuple`'s parts or a `Box`'s numbers, and the `keys` that are wanted tell which.
    """
    if isinstance(tree, np.ndarray):
        return [(bare, tree)]
    found = list(_walk(tree, "", (), keys))
    parts = {name or bare: leaf for name, _, leaf in found}
    if len(parts) == len(found):
        return parts.items()
    # Keys that join to one name get primes, in an order that does not depend on a dict's own.
    names: dict[tuple[Any, ...], str] = {}
    for name, path, _ in sorted(found, key=lambda entry: repr(entry[1])):
        name = name or bare
        while name in names.values():
            name += "'"
        names[path] = name
    return [(names[path], leaf) for _, path, leaf in found]


def _walk(tree: Any, name: str, path: tuple[Any, ...], keys: Collection[str] | None) -> Iterator[tuple[str, Any, Any]]:
    prefix, numbered = name and f"{name}/", isinstance(tree, tuple | spaces.Tuple)
    if keys is not None and isinstance(tree, tuple | list):
        numbered = any(key.startswith(prefix) and key[len(prefix) :][:1].isdigit() for key in keys)
    if numbered or isinstance(tree, Mapping):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _walk(child, f"{prefix}{key}", (*path, key), keys)
    else:
        yield name, path, tree
