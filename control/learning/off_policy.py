"""What every off-policy algorithm here shares: our replay, and updates that run while the envs step."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from .hindsight import GoalReplay, Hindsight
from .overlap import Overlap
from .replay import Replay
from .stand_in import check_observations, refusal


@cache
def with_layer_norm(policy: Any) -> Any:
    """A policy class whose critics normalise their hidden layers."""

    # A local class is pickled by value, so that its zip loads where latentpilot is not installed.
    class LayerNormPolicy(policy):
        def make_critic(self, features_extractor: Any = None) -> Any:
            critic = super().make_critic(features_extractor)
            for network in critic.q_networks:
                for index in range(len(network) - 2, 0, -2):
                    network.insert(index, nn.LayerNorm(network[index - 1].out_features))
            return critic.to(self.device)

    return LayerNormPolicy


def fitting_scale(rewards: Tensor) -> float:
    """What brings large rewards down to about 1. Small ones may only be rare, so they are left as they are."""
    return 1 / max(1.0, float(rewards.square().mean().sqrt()))


class OffPolicy(OffPolicyAlgorithm):
    """Goes before a stock algorithm among the bases. Observations must be one flat Box.

    `layer_norm` normalises the critics' hidden layers. `reward_scale` multiplies rewards in the critics'
    target only, so logged returns are the env's own. If it is None, the first update measures it in the replay.
    With `overlap`, updates run during the steps that follow them in the stock algorithm, so an action can come
    from weights that are one rollout older.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        layer_norm: bool = False,
        overlap: bool = True,
        reward_scale: float | None = 1.0,
        hindsight: Hindsight | None = None,
        **kwargs: Any,
    ) -> None:
        self.layer_norm, self.overlap, self.reward_scale = layer_norm, overlap, reward_scale
        self._hindsight = hindsight
        self._overlap: Overlap | None = None
        self._steps_ahead = 0
        check_observations(self, env)
        super().__init__(policy, env, *args, **kwargs)

    def end_episodes(self) -> None:
        """Truncate the episodes in progress, so that the envs can be lent out. The next `learn` resets them."""
        self.replay.end_episodes()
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
        if self.replay.size() == 0:
            raise ValueError("The replay is empty. Call learn() before train().")
        self._rows = batch_size
        if not self.replay.ready:
            return
        if self.reward_scale is None:
            self.reward_scale = 1.0 if self._hindsight else fitting_scale(self.replay.rewards_held())
        self.replay.reward_scale = self.reward_scale
        if self._overlap is not None and self._steps_ahead:
            self._overlap.defer(range(gradient_steps), self._steps_ahead)
        elif gradient_steps:
            self._prepare(gradient_steps)
            self._run_updates(range(gradient_steps))

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        super().load_replay_buffer(path, truncate_last_traj)
        if truncate_last_traj:
            self.end_episodes()

    @property
    def replay(self) -> Replay:
        if not isinstance(self.replay_buffer, Replay):
            raise refusal(self, f"a {type(self.replay_buffer).__name__} in place of its own replay")
        return self.replay_buffer

    def _prepare(self, updates: int) -> None:
        self.replay.prepare(updates, self._rows)

    def _run_updates(self, indices: Sequence[int]) -> None:
        super().train(len(indices), self._rows)

    def _setup_model(self) -> None:
        if self.layer_norm:
            self.policy_class = with_layer_norm(self.policy_aliases["MlpPolicy"])
        # A stock zip names SB3's own buffers, which ours replaces.
        if self.replay_buffer_class not in (None, Replay, ReplayBuffer, NStepReplayBuffer):
            raise refusal(self, f"replay_buffer_class={self.replay_buffer_class}")
        if unknown := self.replay_buffer_kwargs.keys() - {"n_steps", "gamma"}:
            raise refusal(self, f"the replay_buffer_kwargs {sorted(unknown)}")
        self.replay_buffer_class, self.replay_buffer_kwargs = None, {}
        shape = self.buffer_size, self.observation_space, self.action_space, self.device, self.n_envs
        if self._hindsight:
            self.replay_buffer = GoalReplay(*shape, self.gamma, self._hindsight)
        else:
            self.replay_buffer = Replay(*shape, self.n_steps, self.gamma)
        super()._setup_model()

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self._vec_normalize_env is not None:
            raise refusal(self, "VecNormalize")
        if reset_num_timesteps or self._last_obs is None:
            self.end_episodes()
        self._overlap = Overlap(self.env, self._run_updates, self._prepare) if self.overlap and self.env else None
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        # Left to choose its own buffer, a stock algorithm picks the one that suits `n_steps`.
        buffer = "replay_buffer_class", "replay_buffer_kwargs", "_hindsight"
        return [*super()._excluded_save_params(), *buffer, "_overlap", "_steps_ahead", "_rows"]
