"""When an episode ends without the task's say: at the env's time limit, or cut off because it goes nowhere."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ..schema import Observation
from .old_gym import is_old
from .recipe import Recipe

# In decisions. No episode is cut off within a time limit of this length, and none goes on longer without one.
LONGEST = 10_000
# An episode has stalled when it has paid nothing for the first of these, and then shown nothing new for the second.
_UNPAID, _STALE = 200, 300
# Where Gymnasium's and gym's TimeLimit, MiniGrid and Meta-World keep theirs.
_LIMITS = "_max_episode_steps", "max_episode_steps", "max_steps", "max_path_length"


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Env) or is_old(env):
        yield env
        env = vars(env).get("env", vars(env).get("gym_env"))


def lift_inner_limits(env: gym.Env[Any, Any]) -> None:
    """Leave the outermost `TimeLimit` to decide alone."""
    for layer in [layer for layer in _layers(env) if type(layer).__name__ == "TimeLimit"][1:]:
        layer._max_episode_steps = sys.maxsize


def time_limit(env: gym.Env[Any, Any]) -> int | None:
    """The most steps that an episode takes, if the env says so."""
    limits = [vars(layer).get(name) for layer in _layers(env) for name in _LIMITS]
    # ALE counts frames, and a step may be a random number of them.
    arguments = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
    if frames := arguments.get("max_num_frames_per_episode"):
        limits.append(frames // int(np.min(arguments.get("frameskip", 4))))
    return min((limit for limit in limits if isinstance(limit, int) and 0 < limit < sys.maxsize), default=None)


class Cutoff:
    """Follows one episode. A stalled one is paid nothing, so cutting it off leaves its score as it would have been."""

    def __init__(self, limit: int | None, recipe: Recipe) -> None:
        self._most = max(LONGEST * recipe.repeat, limit or 0, recipe.max_episode_steps or 0)
        self._may_stall = limit is None or limit > LONGEST * recipe.repeat
        self._unpaid = self._stale = 0
        self._seen: set[tuple[int, ...]] = set()

    def see(self, observation: Observation) -> None:
        if self._may_stall and self._unpaid >= _UNPAID:
            checksums = tuple(zlib.crc32(value.tobytes()) for value in observation.values())
            self._stale = self._stale + 1 if checksums in self._seen else 0
            self._seen.add(checksums)

    def due(self, reward: float, length: int) -> bool:
        """After a decision that paid this, at this many env steps."""
        self._unpaid += 1
        if reward:
            self._unpaid = self._stale = 0
            self._seen.clear()
        return self._stale >= _STALE or length >= self._most
