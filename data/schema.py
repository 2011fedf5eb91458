"""The parts of an observation, their order and their roles."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .errors import LatentpilotError
from .spec import FrameSpec, Layout, infer_spec
from .stored import Natural, Record

Observation = dict[str, NDArray[Any]]
IMAGE = "image"
STATE = "state"


class Sensor(Record, frozen=True):
    """A part that is not an image: `size` numbers, or one of `size` classes counted from `first_class`."""

    size: Natural
    first_class: int | None = None

    @property
    def space(self) -> spaces.Space[Any]:
        if self.first_class is None:
            return spaces.Box(-np.inf, np.inf, (self.size,))
        return spaces.Discrete(self.size, start=self.first_class)


class Schema(Record, frozen=True):
    """What the agent observes. If `rendered`, that is the env's rendered frame and nothing else."""

    cameras: dict[str, FrameSpec]
    sensors: dict[str, Sensor]
    rendered: bool = False

    def select(self, observation: Any) -> Observation:
        """Pick the agent's inputs, by flat key, from an observation or a batch of them."""
        found = dict(leaves(observation, IMAGE))
        keys = [*self.cameras, *self.sensors]
        if missing := [key for key in keys if key not in found]:
            raise LatentpilotError(f"The observation lacks {', '.join(missing)}; it has {', '.join(found)}.")
        return {key: np.asarray(found[key]) for key in keys}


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


def infer_schema(space: spaces.Space[Any], layout: Layout | None = None) -> Schema:
    """Sort an observation space into cameras and sensors. Parts that are not arrays, such as text, are left out."""
    cameras: dict[str, FrameSpec] = {}
    sensors: dict[str, Sensor] = {}
    for key, part in leaves(space, IMAGE):
        if isinstance(part, spaces.Box) and (spec := infer_spec(part.shape, part.dtype, layout)):
            cameras[key] = spec
        elif isinstance(part, spaces.Discrete):
            sensors[key] = Sensor(int(part.n), int(part.start))
        elif isinstance(part, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
            sensors[key] = Sensor(int(np.prod(part.shape)))
    return Schema(cameras, sensors)
