"""PPO with a hand-written update, and rollouts that run only the actor at each step."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from .ppo_update import FIGURES, PpoLearner
from .stand_in import StandIn, check_observations, refusal

# SB3 abandons a rollout's remaining updates at this multiple of `target_kl`.
_KL_MARGIN = 1.5


class FastPPO(StandIn[PpoLearner], PPO):
    """SB3's PPO for a flat Box observation, several times as fast. Its zip loads with `PPO.load`.

    Values and log-probabilities are computed in one batch when a rollout ends, so a callback finds them
    in `rollout_buffer` from `on_rollout_end`, and not among each step's locals.
    """

    def __init__(self, policy: str | type[ActorCriticPolicy], env: GymEnv | str, *args: Any, **kwargs: Any) -> None:
        check_observations(self, env)
        super().__init__(policy, env, *args, **kwargs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        space, learner = self.action_space, self._learner
        shape = env.num_envs, *(space.shape or ())
        truncations: dict[tuple[int, int], np.ndarray] = {}
        rollout_buffer.reset()
        callback.on_rollout_start()
        # Callbacks read these locals by the names that SB3 gives them.
        for n_steps in range(n_rollout_steps):
            assert isinstance(self._last_obs, np.ndarray)
            sampled = learner.explore(self._last_obs)
            rollout_buffer.observations[n_steps] = self._last_obs
            rollout_buffer.episode_starts[n_steps] = self._last_episode_starts
            rollout_buffer.actions[n_steps] = sampled
            actions = sampled.reshape(shape)
            clipped_actions = actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            callback.update_locals(locals())
            if not callback.on_step():
                return False
            self._update_info_buffer(infos, dones)
            rollout_buffer.rewards[n_steps] = rewards
            for index in dones.nonzero()[0].tolist():
                last = infos[index].get("terminal_observation")
                if last is not None and infos[index].get("TimeLimit.truncated"):
                    truncations[n_steps, index] = np.array(last)
            self._last_obs, self._last_episode_starts = new_obs, dones  # pyright: ignore[reportAttributeAccessIssue]
        self._appraise(rollout_buffer, truncations)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        progress = self._current_progress_remaining
        assert callable(self.clip_range)
        clip = self.clip_range(progress)
        value_clip = self.clip_range_vf(progress) if callable(self.clip_range_vf) else None
        self._follow_schedule()
        self._learner.configure(clip, value_clip or 0.0, self.ent_coef, self.vf_coef, self.max_grad_norm)
        self._learner.load(self.rollout_buffer)

        epochs: list[list[Tensor]] = []
        for _ in range(self.n_epochs):
            epochs.append([])
            self._n_updates += 1
            if not self._run_epoch(epochs[-1], value_clip is not None):
                break

        table = torch.stack([figures for epoch in epochs for figures in epoch]).cpu().numpy()
        columns = dict(zip(FIGURES, table.T, strict=True))
        losses = columns["policy_gradient_loss"] + self.ent_coef * columns["entropy_loss"]
        columns["loss"] = (losses + self.vf_coef * columns["value_loss"])[-1:]
        columns["approx_kl"] = columns["approx_kl"][-len(epochs[-1]) :]
        for name, column in columns.items():
            self.logger.record(f"train/{name}", float(column.mean()))
        values, returns = self.rollout_buffer.values.ravel(), self.rollout_buffer.returns.ravel()
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/clip_range", clip)
        if value_clip is not None:
            self.logger.record("train/clip_range_vf", value_clip)
        if isinstance(self.action_space, spaces.Box):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    def _run_epoch(self, figures: list[Tensor], clip_values: bool) -> bool:
        """Append each minibatch's figures, and return False if the policy has moved too far to go on."""
        learner = self._learner
        order = torch.from_numpy(np.random.permutation(self.n_steps * self.n_envs)).to(self.device)
        for indices in order.split(self.batch_size):
            figures.append(learner.measure(indices, self.normalize_advantage, clip_values))
            if self.target_kl is not None and figures[-1][FIGURES.index("approx_kl")] > _KL_MARGIN * self.target_kl:
                return False
            learner.step()
        return True

    @torch.no_grad()
    def _appraise(self, buffer: RolloutBuffer, truncations: dict[tuple[int, int], np.ndarray]) -> None:
        """Fill in values, log-probabilities and advantages. A truncated episode is paid its last state's value."""
        assert isinstance(self._last_obs, np.ndarray) and self._last_episode_starts is not None
        observations, actions = (
            buffer.to_torch(array).flatten(0, 1) for array in (buffer.observations, buffer.actions)
        )
        actions = actions.flatten() if isinstance(self.action_space, spaces.Discrete) else actions.float()
        values, log_probs, _ = self.policy.evaluate_actions(observations, actions)
        buffer.values[:] = values.view(-1, self.n_envs).cpu().numpy()
        buffer.log_probs[:] = log_probs.view(-1, self.n_envs).cpu().numpy()
        last_values = self.policy.predict_values(buffer.to_torch(np.stack([*self._last_obs, *truncations.values()])))
        for place, value in zip(truncations, last_values[self.n_envs :, 0].tolist(), strict=True):
            buffer.rewards[place] += self.gamma * value
        buffer.pos, buffer.full = buffer.buffer_size, True
        buffer.compute_returns_and_advantage(last_values[: self.n_envs], self._last_episode_starts)

    def _build_learner(self) -> PpoLearner:
        return PpoLearner(self)

    def _setup_model(self) -> None:
        self._check_settings()
        if self.rollout_buffer_class not in (None, RolloutBuffer):
            raise refusal(self, f"rollout_buffer_class={self.rollout_buffer_class}")
        super()._setup_model()

    def _maybe_recommend_cpu(self, mlp_class_name: str = "ActorCriticPolicy") -> None:
        """SB3's warning against a GPU is about the cost of launching kernels, which CUDA graphs remove."""
