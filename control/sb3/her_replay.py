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

from ...data.envs.goal_reward import pack_info, unpack_info
from ...data.schema import GOALS
from ..config.settings import Strategy
from ..replay.hindsight import Hindsight
from ..replay.replay import Replay, Source, Step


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
        width, seed = sum(self._sizes.values()), int(np.random.randint(2**31))
        self._replay = Replay(buffer_size, n_envs, self.action_dim, width, 1.0, hindsight, seed)
        self._last: NDArray[Any] | None = None
        self._ended = np.zeros(n_envs, bool)

    def _reward(self, achieved: NDArray[Any], desired: NDArray[Any], infos: Any) -> NDArray[Any]:
        assert self.env is not None
        unpacked = list(map(unpack_info, infos)) or [{}] * len(achieved)
        return self.env.env_method("compute_reward", achieved, desired, unpacked, indices=[0])[0]

    def size(self) -> int:
        return len(self._replay) // self.n_envs

    def truncate_last_trajectory(self) -> None:
        self._last = None

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        before, after = (np.concatenate([parts[key] for key in self._sizes], 1) for parts in (obs, next_obs))
        # Nothing tells a buffer that `learn` has reset the envs.
        if self._last is None or (self._last != before)[~self._ended].any():
            self._replay.begin(before)
        # An episode's first observation comes only now, so the row that was opened for it is filled in.
        self._replay.inputs[self._replay.latest] = before
        self._last, self._ended = after, np.array(done, bool)
        ended = np.flatnonzero(done).tolist()
        terminated = self._ended & [not info.get("TimeLimit.truncated") for info in infos]
        step = np.concatenate([after, after[ended]]), action.reshape(self.n_envs, -1), reward, reward, terminated
        self._replay.add(Step(*step, np.full(self.n_envs, Source.AGENT), ended, list(map(pack_info, infos))))

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # pyright: ignore[reportIncompatibleMethodOverride]
        if env is not None:
            raise ValueError("This replay does not apply VecNormalize. Latents are standardised already.")
        both, actions, rewards, discounts = (
            part[0].to(self.device) for part in self._replay.sample(1, batch_size, 1.0)
        )
        before, after = (
            dict(zip(self._sizes, rows.split_with_sizes(list(self._sizes.values()), 1), strict=True))
            for rows in both.chunk(2)
        )
        return DictReplayBufferSamples(before, actions, after, 1 - discounts, rewards)
