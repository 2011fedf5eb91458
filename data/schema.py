"""The parts of an observation, their order and their roles."""

from collections.abc import Iterator, Mapping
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

    @property
    def reads_info(self) -> bool:
        return any(key.startswith(INFO) for key in self.keys)

    def unmeasured(self) -> "Schema":
        """As an env describes itself."""
        return replace(self, sensors={key: Sensor(s.size, s.first_class) for key, s in self.sensors.items()})

    def select(self, observation: Any, info: Mapping[str, Any] | None = None, frame: Any = None) -> Observation:
        """Pick the agent's inputs, by flat key, from an observation or a batch of them."""
        found = dict(leaves(observation, IMAGE))
        if not isinstance(observation, Mapping | tuple):
            found[STATE] = observation
        if self.render_key and frame is not None:
            found[self.render_key] = frame
        elif self.rendered and len(self.keys) > 1:
            raise LatentpilotError("This agent also sees the rendered frame. Pass frame=env.render() as well.")
        if info is not None and self.reads_info:
            found = self._blank_info() | dict(leaves({"info": info}, "")) | found
        if missing := [key for key in self.keys if key not in found]:
            advice = " Pass the env's info as well." if missing[0].startswith(INFO) else ""
            raise LatentpilotError(f"The observation lacks {', '.join(missing)}; it has {', '.join(found)}.{advice}")
        return {key: self._as_array(key, found[key], info is not None) for key in self.keys}

    def _as_array(self, key: str, value: Any, single: bool) -> NDArray[Any]:
        # Nothing declares the type of a value in info, so it may be an int at one step and a float at the next.
        loose = single and key in self.sensors and key.startswith(INFO)
        return np.ravel(value).astype(np.float32) if loose else np.asarray(value)

    def _blank_info(self) -> Observation:
        """Many envs fill in `info` only from the first step on."""
        blanks = {key: np.zeros(sensor.size, np.float32) for key, sensor in self.sensors.items()}
        blanks |= {key: np.zeros(spec.shape, spec.dtype) for key, spec in self.cameras.items()}
        return {key: blank for key, blank in blanks.items() if key.startswith(INFO)}


def leaves(tree: Any, bare: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Walk a nested observation or space. Keys join with "/", and one with no nesting is named `bare`."""
    if isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, tuple | spaces.Tuple):
        children = enumerate(tree)
    else:
        yield prefix or bare, tree
        return
    for key, child in children:
        yield from leaves(child, bare, f"{prefix}/{key}" if prefix else str(key))
