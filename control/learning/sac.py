"""SAC with a hand-written update that runs while the envs step."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.type_aliases import GymEnv, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from .overlap import Overlap
from .replay import Replay
from .sac_update import SacLearner
from .stand_in import StandIn


@cache
def _layer_norm_policy() -> type[SACPolicy]:
    # A local class is pickled by value, so that its zip loads where latentpilot is not installed.
    class LayerNormPolicy(SACPolicy):
        def make_critic(self, features_extractor: Any = None) -> ContinuousCritic:
            critic = super().make_critic(features_extractor)
            for network in critic.q_networks:
                assert isinstance(network, nn.Sequential)
                for index in range(len(network) - 2, 0, -2):
                    network.insert(index, nn.LayerNorm(network[index - 1].out_features))  # pyright: ignore[reportArgumentType]
            return critic.to(self.device)

    return LayerNormPolicy


class FastSAC(StandIn[SacLearner], SAC):
    """SB3's SAC for a flat Box observation, several times as fast. Its zip loads with `SAC.load`.

    `layer_norm` normalises the critics' hidden layers. `reward_scale` multiplies rewards in the critics'
    target only, so logged returns are the env's own. With `overlap`, updates run during the steps that
    follow them in stock SAC, so an action can come from weights that are one rollout older.
    """

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        *args: Any,
        layer_norm: bool = False,
        overlap: bool = True,
        reward_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.layer_norm, self.overlap, self.reward_scale = layer_norm, overlap, reward_scale
        self._overlap: Overlap | None = None
        self._steps_ahead = 0
        self._check_observations(env)
        super().__init__(policy, env, *args, **kwargs)

    def end_episodes(self) -> None:
        """Truncate the episodes in progress, so that the envs can be lent out. The next `learn` resets them."""
        self._replay.end_episodes()
        self._last_obs = None

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        self._steps_ahead = 0
        if self._overlap is None:
            return super().collect_rollouts(env, callback, train_freq, *args, **kwargs)
        rollout = super().collect_rollouts(self._overlap, callback, train_freq, *args, **kwargs)
        self._overlap.flush()
        if rollout.continue_training and self.num_timesteps < self._total_timesteps:
            by_step = train_freq.unit == TrainFrequencyUnit.STEP
            self._steps_ahead = train_freq.frequency if by_step else rollout.episode_timesteps
        return rollout

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Update now, or during the next rollout if `learn` is about to collect one."""
        if self._replay.size() == 0:
            raise ValueError("The replay is empty. Call learn() before train().")
        self._follow_schedule()
        self._rows = batch_size
        if self._overlap is not None and self._steps_ahead:
            self._overlap.defer(range(gradient_steps), self._steps_ahead)
        elif gradient_steps:
            self._run_updates(range(gradient_steps))

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        super().load_replay_buffer(path, truncate_last_traj)
        self._drop_learner()
        if truncate_last_traj:
            self.end_episodes()

    @property
    def _replay(self) -> Replay:
        if not isinstance(self.replay_buffer, Replay):
            raise self._refusal(f"a {type(self.replay_buffer).__name__} in place of its own replay")
        return self.replay_buffer

    def _run_updates(self, indices: Sequence[int]) -> None:
        learner = self._learner
        for index in indices:
            tau = 0.0 if index % self.target_update_interval else self.tau
            learner.update(self._rows, tau, self.target_entropy, self.reward_scale)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, mean in learner.take_means(len(indices)).items():
            self.logger.record(f"train/{name}", mean)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts or action_noise is not None:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        assert isinstance(self._last_obs, np.ndarray) and isinstance(self.action_space, spaces.Box)
        scaled = self._learner.explore(self._last_obs).reshape(n_envs, *self.action_space.shape)
        return self.policy.unscale_action(scaled), scaled

    def _build_learner(self) -> SacLearner:
        return SacLearner(self, self._replay)

    def _setup_model(self) -> None:
        self._check_settings(SACPolicy, _layer_norm_policy())
        if self.layer_norm:
            self.policy_class = _layer_norm_policy()
        # A stock zip names SB3's own buffers, which ours replaces.
        if self.replay_buffer_class not in (None, Replay, ReplayBuffer, NStepReplayBuffer):
            raise self._refusal(f"replay_buffer_class={self.replay_buffer_class}")
        if unknown := self.replay_buffer_kwargs.keys() - {"n_steps", "gamma"}:
            raise self._refusal(f"the replay_buffer_kwargs {sorted(unknown)}")
        self.replay_buffer_class, self.replay_buffer_kwargs = None, {}
        self.replay_buffer = Replay(
            self.buffer_size,
            self.observation_space,
            self.action_space,
            self.device,
            self.n_envs,
            n_steps=self.n_steps,
            gamma=self.gamma,
        )
        super()._setup_model()

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self._vec_normalize_env is not None:
            raise self._refusal("VecNormalize")
        if reset_num_timesteps or self._last_obs is None:
            self.end_episodes()
        self._overlap = Overlap(self.env, self._run_updates) if self.overlap and self.env is not None else None
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        # Left to choose its own buffer, stock SAC picks the one that suits `n_steps`.
        buffer = "replay_buffer_class", "replay_buffer_kwargs"
        return [*super()._excluded_save_params(), *buffer, "_overlap", "_steps_ahead", "_rows"]
