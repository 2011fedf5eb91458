"""SAC, TD3, DDPG and DQN with hand-written updates. Each one's zip loads with the stock class."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.noise import ActionNoise

from .dqn_update import DqnLearner
from .off_policy import OffPolicy
from .replay_learner import ReplayLearner
from .sac_update import SacLearner
from .stand_in import StandIn
from .td3_update import Td3Learner

Learner = TypeVar("Learner", bound=ReplayLearner)


class _Fast(StandIn[Learner], OffPolicy, Generic[Learner]):
    @abstractmethod
    def _update(self, index: int) -> None:
        """One update, the `index`th of a call to `train`."""

    def _run_updates(self, indices: Sequence[int]) -> None:
        self._follow_schedule()
        for index in indices:
            self._n_updates += 1
            self.replay.advance(self._rows)
            self._update(index)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, mean in self._learner.take_means().items():
            self.logger.record(f"train/{name}", mean)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        self._drop_learner()
        super().load_replay_buffer(path, truncate_last_traj)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        assert isinstance(self._last_obs, np.ndarray)
        chosen = self._learner.explore(self._last_obs).reshape(n_envs, *(self.action_space.shape or ()))
        if not isinstance(self.action_space, spaces.Box):
            return chosen, chosen
        if action_noise is not None:
            chosen = (chosen + action_noise()).clip(-1, 1)
        return self.policy.unscale_action(chosen), chosen

    def _setup_model(self) -> None:
        self._check_settings()
        super()._setup_model()


class FastSAC(_Fast[SacLearner], SAC):
    def _build_learner(self) -> SacLearner:
        return SacLearner(self, self.replay)

    def _update(self, index: int) -> None:
        tau = 0.0 if index % self.target_update_interval else self.tau
        self._learner.update(self._rows, tau, self.target_entropy, self.reward_scale)


class FastTD3(_Fast[Td3Learner], TD3):
    def _build_learner(self) -> Td3Learner:
        return Td3Learner(self, self.replay)

    def _update(self, index: int) -> None:
        noise = self.target_policy_noise, self.target_noise_clip
        self._learner.update(self._rows, self._n_updates % self.policy_delay == 0, self.tau, *noise, self.reward_scale)


class FastDDPG(FastTD3, DDPG):
    pass


class FastDQN(_Fast[DqnLearner], DQN):
    """Each env decides for itself whether to act at random, where in stock DQN all do so together."""

    def _build_learner(self) -> DqnLearner:
        return DqnLearner(self, self.replay)

    def _update(self, index: int) -> None:
        self._learner.update(self._rows, self.max_grad_norm, self.reward_scale)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._learner.follow(self.tau)
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.action_space, spaces.Discrete)
        greedy, _ = super()._sample_action(learning_starts, action_noise, n_envs)
        random = np.random.randint(self.action_space.n, size=n_envs)
        chosen = np.where(np.random.random(n_envs) < self.exploration_rate, random, greedy)
        return chosen, chosen
