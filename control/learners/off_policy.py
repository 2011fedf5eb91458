"""Stock SAC, TQC, TD3, DDPG and DQN, learning from our replay."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor

from ..agent.policy import Policy
from ..config.settings import ReplaySettings, Settings
from ..replay.replay import Batch, Replay
from .learner import Decisions
from .sb3_learner import SDE_STEPS, Sb3Learner

# A small budget must not all go to random play.
_MOST_WARM_UP = 0.2


class Batches:
    """Stands where a stock model has its replay buffer, and hands it our batches."""

    def __init__(self) -> None:
        self.queue: Iterator[Batch] = iter(())

    def sample(self, batch_size: int, env: None = None) -> ReplayBufferSamples:
        observations, actions, returns, discounts = next(self.queue)
        first, last = observations.chunk(2)
        return ReplayBufferSamples(first, actions, last, (discounts == 0).float(), returns, discounts)


class OffPolicyLearner(Sb3Learner):
    """Explores at random until the replay is warm. The number of updates follows the decisions, never the clock."""

    def __init__(self, model: Any, settings: Settings, classes: Sequence[int], section: ReplaySettings) -> None:
        super().__init__(model, settings, classes)
        self._section, self._owed, self._used, self.random_share = section, 0.0, 0.0, 1.0

    def set_progress(self, used: float) -> None:
        super().set_progress(used)
        self._used = used

    def _epsilon(self) -> float:
        """The share of random choices after the warm-up, which only discrete actions need."""
        dqn = self._settings.dqn
        return max(dqn.final_random, 1 - self._used / dqn.exploration) if self._classes else 0.0

    def sample(self, replay: Replay, decisions: float) -> Batch | None:
        section = self._section
        warm = replay.added >= section.learning_starts or replay.demos or self._used >= _MOST_WARM_UP
        self.random_share = self._epsilon() if warm else 1.0
        self._owed += decisions * section.updates_per_step if warm and len(replay) else 0
        # A stock update draws new gSDE noise, so it waits until the noise is due anyway.
        if self._owed < 1 or (self.model.use_sde and self._steps and (self._steps + 1) % SDE_STEPS):
            return None
        updates, self._owed = divmod(self._owed, 1)
        demo_share = self._settings.agent.demo_share
        return replay.sample(int(updates), section.batch_size, section.gamma, section.n_steps, demo_share)

    def act(self, inputs: NDArray[Any]) -> Decisions:
        shape = len(inputs), len(self._classes) or self.model.action_space.shape[0]
        choices = self._explore(inputs).reshape(shape)
        if self.model.action_noise:
            choices = (choices + self._rng.normal(0, self._settings.td3.noise, shape)).clip(-1, 1)
        random = self._rng.random(len(inputs)) < self.random_share
        if self.random_share:
            drawn = self._rng.integers(self._classes, size=shape) if self._classes else self._rng.uniform(-1, 1, shape)
            choices = np.where(random[:, None], drawn, choices)
        self._count_step()
        return Decisions(choices if self._classes else choices.astype(np.float32, copy=False), random)

    @torch.no_grad()
    def _explore(self, inputs: NDArray[Any]) -> NDArray[Any]:
        self.model.policy.set_training_mode(False)
        if self._sde_due():
            self.model.actor.reset_noise(len(inputs))
        return self.model.policy._predict(self._tensor(inputs), deterministic=False).cpu().numpy()

    def update(self, sampled: Batch | None) -> None:
        if sampled is not None:
            self._learn(Batch(*(part.to(self.model.device, non_blocking=True) for part in sampled)))
        self._follow()

    def _learn(self, batches: Batch) -> None:
        self.model.replay_buffer.queue = batches.each()
        self.model.train(*batches.actions.shape[:2])

    def _follow(self) -> None:
        """DQN's target network moves with the steps, and the others' with the updates."""
        self.model._on_step()

    def figures(self) -> dict[str, float]:
        return super().figures() | ({"rollout/exploration_rate": self._epsilon()} if self._classes else {})

    def policy(self) -> Policy:
        if self._classes:
            return self._export(self.model.q_net.q_net, "argmax")
        actor = self.model.actor
        return self._export([*actor.latent_pi, actor.mu] if hasattr(actor, "latent_pi") else actor.mu, "tanh")

    def _probes(self, inputs: Tensor) -> Tensor:
        if self._classes:
            return super()._probes(inputs)
        greedy = self.model.policy._predict(inputs, deterministic=True)
        return (greedy + 0.5 * torch.randn_like(greedy)).clamp(-1, 1)

    def _answers(self, inputs: Tensor, actions: Tensor) -> list[Tensor]:
        if self._classes:
            values = self.model.q_net(inputs)
            # The differences between actions are tiny beside the values, and they are what decides.
            return [values - values.mean(1, keepdim=True), values.mean(1)]
        actor, values = self.model.actor, self.model.critic(inputs, actions)
        judged = values.unbind(1) if isinstance(values, Tensor) else values
        if not hasattr(actor, "latent_pi"):
            return [actor(inputs), *judged]
        hidden = actor.latent_pi(inputs)
        return [actor.mu(hidden), *([] if self.model.use_sde else [actor.log_std(hidden)]), *judged]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"owed": self._owed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._owed = state.get("owed", 0.0)
