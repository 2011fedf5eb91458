"""Chooses an agent's inputs among all that an env offers, gives them flat keys, and holds them to their spaces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..errors import Fault, LatentpilotError
from ..schema import ACHIEVED, DESIRED, GOALS, IMAGE, INFO, RENDER, STATE, Observation, Schema, Sensor, leaves
from ..spec import FrameSpec, infer_spec
from .recipe import Recipe

Part = FrameSpec | Sensor
_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete
# Rounding may put a float beyond its bound by this share of the largest value.
_SLACK = 1e-5


class FlatKeys(gym.ObservationWrapper[dict[str, Any], Any, Any]):
    """Turns nested `Dict` and `Tuple` observations, which Stable-Baselines3 cannot vectorise, into one `Dict`.

    Keys are joined by "/", and keep their order. Parts that are not arrays, such as text, are left out.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._parts = {key: part for key, part in leaves(env.observation_space, IMAGE) if isinstance(part, _ARRAYS)}
        self.observation_space = spaces.Dict(list(self._parts.items()))

    def observation(self, observation: Any) -> dict[str, Any]:
        found = dict(leaves(observation, IMAGE, self._parts))
        return {key: found[key] for key in self._parts}


def infer_schema(
    space: spaces.Space[Any],
    recipe: Recipe | None = None,
    sample_info: Callable[[], Mapping[str, Any]] = dict,
    sample_frame: Callable[[], NDArray[Any] | None] = lambda: None,
) -> Schema:
    """Sort what the recipe asks for into cameras and sensors. Parts that are not arrays, such as text, are left out.

    With no camera among them, the env's own are added, or else its rendered frame, which hides all that is not named.
    """
    recipe = recipe or Recipe("The env")
    own = {key: part for key, leaf in leaves(space, IMAGE) if (part := _declared(leaf, recipe))}
    if isinstance(own.get(IMAGE), Sensor) and not isinstance(space, spaces.Dict):
        own = {STATE: own[IMAGE]}
    offered = dict(own)
    if any(name.startswith(INFO) for name in recipe.observe):
        values = leaves({"info": sample_info()}, "")
        offered |= {key: part for key, value in values if (part := _seen(value, recipe))}
    for name in (*recipe.observe, *recipe.ignore):
        if name != RENDER and not any(_under(key, [name]) for key in offered):
            raise LatentpilotError(f'{recipe.id} has no input "{name}". It offers {", ".join([*offered, RENDER])}.')

    kept = {key: part for key, part in offered.items() if not _under(key, recipe.ignore)}
    cameras = {key: part for key, part in kept.items() if key in own and isinstance(part, FrameSpec)}
    chosen = {key: part for key, part in kept.items() if _under(key, recipe.observe)}
    rendered = RENDER in recipe.observe and RENDER not in own
    if not rendered and not any(isinstance(part, FrameSpec) for part in chosen.values()):
        chosen = cameras | chosen if recipe.observe or not cameras else kept
        rendered = not cameras
    if rendered:
        frame = sample_frame()
        spec = None if frame is None else infer_spec(frame.shape, frame.dtype, recipe.layout)
        if spec is None:
            return Schema({}, {})
        chosen = {RENDER if IMAGE in own else IMAGE: spec} | chosen
    return Schema(
        {key: part for key, part in chosen.items() if isinstance(part, FrameSpec)},
        {key: part for key, part in chosen.items() if isinstance(part, Sensor)},
        rendered,
        goals=_has_goals(chosen),
    )


def camera_note(space: spaces.Space[Any], recipe: Recipe, schema: Schema) -> str | None:
    """One line for the user, if the rendered frame was taken as the camera unasked."""
    if not schema.rendered or RENDER in recipe.observe:
        return None
    small = [leaf.shape for _, leaf in leaves(space, IMAGE) if isinstance(leaf, spaces.Box) and len(leaf.shape) == 3]
    if small and not recipe.layout:
        layout = "HWC" if small[0][2] <= small[0][0] else "CHW"
        advice = f"If its array of shape {small[0]} is one: --set env.layout={layout}"
    else:
        advice = "--observe NAME chooses other inputs."
    return f"{recipe.id} observes nothing that looks like an image, so its rendered frame is the camera. {advice}"


def state_schema(space: spaces.Space[Any], recipe: Recipe) -> Schema:
    """The state that a rendered frame would hide, with no camera at all."""
    own = {key: part for key, leaf in leaves(space, STATE) if (part := _declared(leaf, recipe))}
    sensors = {key: part for key, part in own.items() if isinstance(part, Sensor) and not _under(key, recipe.ignore)}
    if not sensors or any(isinstance(part, FrameSpec) for part in own.values()):
        raise LatentpilotError(f"{recipe.id} has no state apart from its images. Leave state out of --compare.")
    return Schema({}, sensors, goals=_has_goals(sensors))


def _has_goals(parts: Mapping[str, Part]) -> bool:
    return all(key in parts for key in GOALS) and _alike(parts[ACHIEVED], parts[DESIRED])


def _under(key: str, names: Iterable[str]) -> bool:
    return any(key == name or key.startswith(f"{name}/") for name in names)


def _declared(space: spaces.Space[Any], recipe: Recipe) -> Part | None:
    if isinstance(space, spaces.Box) and (spec := infer_spec(space.shape, space.dtype, recipe.layout)):
        return spec.declaring(space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return Sensor(int(space.n), int(space.start))
    return Sensor(int(np.prod(space.shape or ()))) if isinstance(space, _ARRAYS) else None


def _seen(value: Any, recipe: Recipe) -> Part | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind not in "biuf":
        return None
    return infer_spec(array.shape, array.dtype, recipe.layout) or Sensor(array.size)


def _alike(first: Part, second: Part) -> bool:
    return (
        first.same_frames(second) if isinstance(first, FrameSpec) and isinstance(second, FrameSpec) else first == second
    )


def breaches(observation: Observation, space: spaces.Space[Any], schema: Schema, env: str) -> list[Fault]:
    """Where the agent's inputs are not what `space` promises. Each camera or sensor has a kind of fault once."""
    parts = dict(leaves(space, STATE)) | dict(leaves(space, IMAGE))
    return [
        fault
        for key, value in observation.items()
        for fault in _breaches(value, parts[key], f'"{key}" in {env}', key in schema.cameras)
    ]


def _breaches(value: NDArray[Any], space: spaces.Space[Any], name: str, is_camera: bool) -> Iterator[Fault]:
    shape = space.shape or ()
    if value.size != np.prod(shape):
        problem = f"{name} is declared with shape {shape}, but the env gave {value.shape}."
        yield Fault("shape", problem, "Make its observation_space match.", fatal=True)
        return
    outside = _outside(value.reshape(shape), space) if isinstance(space, spaces.Box) else value
    if not is_camera and not np.isfinite(outside).all():
        # In a frame these mean "no reading", and the encoder replaces them. A sensor goes straight to the agent.
        problem = f"{name} holds NaN or infinite values that its space does not allow."
        yield Fault("values", problem, "Replace them with a finite number in the env.", fatal=True)
    elif not isinstance(space, spaces.Box):
        if value.reshape(shape).astype(space.dtype) not in space:
            problem = f"{name} gave {value}, which is outside its declared space, {space}."
            yield Fault("values", problem, "Make its observation_space cover every value.")
    elif outside.size:
        problem = (
            f"{name} is declared to lie in {space.low.min():g}..{space.high.max():g}, but the env gave "
            f"{outside[np.abs(outside).argmax()]:g}, which is outside that range."
        )
        yield Fault("values", problem, "Scale or clip its values, or widen the bounds in its observation_space.")
    if isinstance(space, spaces.Box) and not np.can_cast(value.dtype, space.dtype, "equiv" if is_camera else "safe"):
        problem = f"{name} is declared with dtype {space.dtype}, but the env gave {value.dtype}."
        yield Fault("dtype", problem, f"Return it as {space.dtype}, or declare {value.dtype} in observation_space.")


def _outside(value: NDArray[Any], space: spaces.Box) -> NDArray[Any]:
    slack = _SLACK * np.abs(value).max(initial=0, where=np.isfinite(value)) if value.dtype.kind == "f" else 0
    with np.errstate(over="ignore"):
        return value[~((value + slack >= space.low) & (value - slack <= space.high))]
