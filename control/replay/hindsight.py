"""Goals: the one function behind real and relabelled rewards, and hindsight experience replay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...ae.encoder import Encoder
from ...data.schema import ACHIEVED
from ..agent.policy_input import PolicyInput, goal_gap
from ..config.settings import Strategy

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


class Hindsight(NamedTuple):
    """Inputs end with the achieved and the desired goal, `size` numbers each. `reward` takes packed infos.

    Every reward in a batch, real or relabelled, comes from it. Ends of episodes are never relabelled.
    """

    size: int
    reward: Reward
    strategy: Strategy = "future"
    share: float = 0.8
    keeps_infos: bool = True
    # Whether the goals' gap comes before them.
    gap: bool = False

    @property
    def achieved(self) -> slice:
        return slice(-2 * self.size, -self.size)

    def offsets(self, earlier: NDArray[Any], later: NDArray[Any], rng: np.random.Generator) -> NDArray[np.int64]:
        """How many steps on to take each goal from, given how many its episode has before it and after it."""
        if self.strategy == "final":
            return later
        back = earlier if self.strategy == "episode" else 0
        return (rng.random(later.shape) * (back + later + 1)).astype(np.int64) - back

    def relabel(self, observations: NDArray[Any], goals: NDArray[Any], infos: Sequence[Any]) -> NDArray[np.float32]:
        """Put `goals` (updates, rows, size) into the observations of a `Batch`, and return the rewards."""
        updates, rows, size = goals.shape
        both, kept = observations.reshape(updates, 2, rows, -1), rows - round(self.share * rows)
        both[:, :, kept:, -size:] = goals[:, None, kept:]
        achieved, desired = both[..., self.achieved], both[..., -size:]
        if self.gap:
            both[..., -3 * size : -2 * size] = goal_gap(torch.from_numpy(achieved), torch.from_numpy(desired)).numpy()
        rewards = self.reward(achieved[:, 1].reshape(-1, size), desired[:, 1].reshape(-1, size), infos)
        return np.asarray(rewards, np.float32).reshape(updates, rows)
