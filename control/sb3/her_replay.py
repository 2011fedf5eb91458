"""Our hindsight replay, for stock Stable-Baselines3 algorithms in users' own scripts."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from ...data.envs.goal_reward import unpack_info
from ...data.schema import GOALS
from ..config.settings import Strategy
from ..learning.hindsight import GoalReplay, Hindsight


class HerReplay(HerReplayBuffer):
    """Stands in for `HerReplayBuffer` on a `VecEncode`. It is faster, and always keeps each transition's `info`.

    It needs no `learning_starts`: an unfinished episode offers the goals that it has reached so far.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Strategy = "future",
        copy_info_dict: bool = True,
    ) -> None:
        # The parents' own constructors would only allocate the arrays that this class replaces.
        BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        if goal_selection_strategy not in ("future", "final", "episode"):
            raise ValueError(f"goal_selection_strategy is future, final or episode, not {goal_selection_strategy!r}.")
        self.env, self.handle_timeout_termination = env, True
        keys = [*(key for key in observation_space if key not in GOALS), *GOALS]
        self._sizes = {key: spaces.flatdim(observation_space[key]) for key in keys}
        share = n_sampled_goal / (n_sampled_goal + 1)
        hindsight = Hindsight(self._sizes[GOALS[0]], self._reward, goal_selection_strategy, share, copy_info_dict)
        flat = spaces.Box(-np.inf, np.inf, (sum(self._sizes.values()),))
        self._replay = GoalReplay(buffer_size, flat, action_space, device, n_envs, 1.0, hindsight)
        self._last = np.empty(0)

    def _reward(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Any) -> NDArray[Any]:
        assert self.env is not None
        unpacked = list(map(unpack_info, infos)) or [{}] * len(achieved)
        return self.env.env_method("compute_reward", achieved, desired, unpacked, indices=[0])[0]

    def size(self) -> int:
        return self._replay.size()

    def truncate_last_trajectory(self) -> None:
        self._replay.end_episodes()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        before, after = (np.concatenate([parts[key] for key in self._sizes], 1) for parts in (obs, next_obs))
        # Nothing tells a buffer that `learn` has reset the envs.
        if len(self._last) and (self._last != before)[self._going].any():
            self._replay.end_episodes()
        self._last, self._going = after, ~np.asarray(done, bool)
        self._replay.add(before, after, action, reward, done, infos)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # pyright: ignore[reportIncompatibleMethodOverride]
        flat = self._replay.sample(batch_size, env)
        before, after = (
            dict(zip(self._sizes, rows.split_with_sizes(list(self._sizes.values()), 1), strict=True))
            for rows in (flat.observations, flat.next_observations)
        )
        return DictReplayBufferSamples(before, flat.actions, after, flat.dones, flat.rewards)
