"""Hindsight experience replay: a share of each batch gets a goal that its episode really reached."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..agent.goals import Reward
from ..agent.policy_input import goal_gap
from ..config.settings import Strategy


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
