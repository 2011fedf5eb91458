"""An env's own `compute_reward`, for batches of goals, with each transition's `info`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..errors import LatentpilotError

# Larger arrays in an info are pictures or point clouds, which a replay of latents must not hold.
MOST_INFO_NUMBERS = 256
_ARRAY = 1
# Rows that are computed both ways, and batches for which that is done, before the batched way is trusted.
_CHECKED_ROWS = 32
_CHECKED_BATCHES = 20


def _plain(value: Any) -> Any:
    """What msgpack can hold of a value; None for objects and large arrays."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        small = value.size <= MOST_INFO_NUMBERS and value.dtype.kind in "biuf"
        fields = value.dtype.str, value.shape, value.tobytes() if small else b""
        return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(fields)) if small else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key != "terminal_observation"}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value] if len(value) <= MOST_INFO_NUMBERS else None
    return value if isinstance(value, str | int | float) else None


def _array(_: int, data: memoryview) -> NDArray[Any]:
    dtype, shape, raw = msgspec.msgpack.decode(data)
    return np.frombuffer(raw, dtype).reshape(shape).copy()


def pack_info(info: Mapping[str, Any]) -> bytes:
    """An info's numbers and text, in a few bytes that can be stored without pickling."""
    return msgspec.msgpack.encode(_plain(info))


unpack_info: Callable[[bytes], dict[str, Any]] = msgspec.msgpack.Decoder(ext_hook=_array).decode


class GoalReward:
    """Calls `compute` with whole batches if that gives what one goal at a time does, and otherwise row by row."""

    def __init__(self, compute: Callable[[Any, Any, Any], Any], space: spaces.Space[Any]) -> None:
        self._compute, self._space = compute, space
        self._batched, self._checks = True, 0

    def __call__(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Sequence[Any]) -> NDArray[np.float32]:
        achieved, desired = self._typed(achieved), self._typed(desired)
        if self._batched and len(infos) > 1:
            rewards, rows = self._together(achieved, desired, infos), min(len(infos), _CHECKED_ROWS)
            if rewards is not None and self._checks < _CHECKED_BATCHES:
                self._checks += 1
                # One that cannot take a single goal leaves nothing to compare with.
                with suppress(LatentpilotError):
                    alone = self._alone(achieved[:rows], desired[:rows], infos[:rows])
                    rewards = rewards if np.allclose(alone, rewards[:rows], 1e-4, 1e-6) else None
            if rewards is not None:
                return rewards
            self._batched = False
        try:
            return self._alone(achieved, desired, infos)
        except LatentpilotError:
            if not self._batched or (rewards := self._together(achieved, desired, infos)) is None:
                raise
            return rewards

    def _typed(self, goals: NDArray[Any]) -> NDArray[Any]:
        dtype = np.dtype(self._space.dtype)
        goals = np.asarray(goals) if dtype.kind == "f" else np.round(goals)
        return goals.astype(dtype).reshape(len(goals), *(self._space.shape or ()))

    def _together(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Sequence[Any]) -> NDArray[Any] | None:
        try:
            rewards = np.asarray(self._compute(achieved, desired, np.array(infos, object)), np.float32)
        except Exception:
            # A function that was written for one goal can fail on a batch in any way.
            return None
        return rewards.ravel() if rewards.size == len(infos) and rewards.ndim else None

    def _alone(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Sequence[Any]) -> NDArray[np.float32]:
        rows = zip(achieved, desired, infos, strict=True)
        try:
            return np.array([np.asarray(self._compute(*row)).item() for row in rows], np.float32)
        except Exception as error:
            raise LatentpilotError(
                f"The env's compute_reward(achieved_goal, desired_goal, info) raised {type(error).__name__}: {error}\n"
                f"It must return a number per goal. Its info keeps arrays of up to {MOST_INFO_NUMBERS} numbers."
            ) from error
