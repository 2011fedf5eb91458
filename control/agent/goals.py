"""The one function behind real and relabelled rewards. Goals are rows of numbers, as `PolicyInput` gives them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ae.encoder import Encoder
from ...data.schema import ACHIEVED
from .policy_input import PolicyInput

# (achieved, desired, infos) to one reward per row.
Reward = Callable[[NDArray[Any], NDArray[Any], Sequence[Any]], NDArray[Any]]


def goal_reward(policy_input: PolicyInput, compute: Reward) -> Reward:
    """`compute` is the env's own reward, in its own units. Pictured goals do without it."""
    if ACHIEVED in policy_input.encoders:
        return _Likeness(policy_input.encoders[ACHIEVED])
    restore = policy_input.numbers[ACHIEVED].restore
    return lambda achieved, desired, infos: compute(restore(achieved), restore(desired), infos)


class _Likeness:
    """Falls from 0 for equal pictures, through -0.5 at one usual step's distance, towards -1.

    Unlike a threshold, it keeps paying for precision, so it suits a task whatever its own tolerance is.
    Distance is that between keypoints, which follows the true one; a dense latent serves only without them.
    """

    def __init__(self, encoder: Encoder) -> None:
        statistics, self._points = encoder.info.statistics, encoder.keypoints
        self._std = np.array(statistics.std[: 2 * self._points], np.float32)
        self._usual = float(self._length(np.array([statistics.motion], np.float32))[0])

    def _length(self, moves: NDArray[Any]) -> NDArray[Any]:
        if not self._points:
            return np.linalg.norm(moves, axis=1)
        moves = np.square(moves[:, : 2 * self._points] * self._std)
        return np.sqrt(moves[:, : self._points] + moves[:, self._points :]).mean(1)

    def __call__(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Sequence[Any]) -> NDArray[np.float32]:
        distance = self._length(achieved - desired)
        return (-distance / (distance + self._usual)).astype(np.float32)
