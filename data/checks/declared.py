"""Holds an observation against the space that its env declares."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..errors import Fault
from ..schema import IMAGE, STATE, Observation, Schema, leaves

# Rounding may put a float beyond its bound by this share of the largest value.
_SLACK = 1e-5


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
