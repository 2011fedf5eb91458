"""PPO's arithmetic: one minibatch's gradients, its step, and one exploring action."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor

from ...ae.device import Graphed
from .adam import FlatAdam
from .distributions import distribution_for
from .flat import FlatParameters
from .mlp import Mlp, parameter_groups, stages

# What `PpoLearner.measure` returns, under SB3's log names.
FIGURES = ["approx_kl", "policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction"]


class PpoLearner:
    """Trains a stock PPO model's networks in place, with the same losses and gradients as its own `train`."""

    def __init__(self, model: PPO) -> None:
        policy, device = model.policy, model.device
        actor = stages([*policy.mlp_extractor.policy_net, policy.action_net])
        critic = stages([*policy.mlp_extractor.value_net, policy.value_net])
        log_std = [[parameter] for parameter in policy.parameters(recurse=False)]
        self._weights = FlatParameters([*parameter_groups([*actor, *critic]), *log_std])
        self._actor, self._critic = Mlp(actor, self._weights), Mlp(critic, self._weights)
        self._distribution = distribution_for(policy, self._weights)
        self._adam = FlatAdam(policy.optimizer, self._weights)
        self.optimisers = [self._adam]

        size = model.n_steps * model.n_envs
        # The observations, the encoded actions, and (log-probability, value, advantage, return).
        widths = policy.features_dim, actor[-1][0].out_features, 4
        self._rollout = [torch.zeros(size, width, device=device) for width in widths]
        self._picked = torch.zeros(size, dtype=torch.int64, device=device)
        # A tensor, because these may follow schedules, and a CUDA graph would freeze a number.
        self._settings = torch.zeros(5, device=device)
        self._clip, self._value_clip, self._entropy_weight, self._value_weight, self._max_norm = self._settings.unbind()
        self._one = torch.ones((), device=device)
        self._seen = torch.zeros(model.n_envs, policy.features_dim, device=device)

        self._measure = Graphed(self._gradients, device)
        self.step = Graphed(self._step, device)
        self._explore = Graphed(self._sample, device)

    def explore(self, observations: NDArray[Any]) -> NDArray[Any]:
        """Sample actions (n_envs, action_dim)."""
        self._seen.copy_(torch.from_numpy(np.array(observations, np.float32)))
        return self._explore().cpu().numpy()

    def load(self, buffer: RolloutBuffer) -> None:
        """Take a finished rollout, in SB3's order: one env after another."""
        columns = np.stack((buffer.log_probs, buffer.values, buffer.advantages, buffer.returns), -1)
        observations, actions, scalars = (
            torch.from_numpy(buffer.swap_and_flatten(array)) for array in (buffer.observations, buffer.actions, columns)
        )
        for table, rows in zip(self._rollout, (observations, self._distribution.encode(actions), scalars), strict=True):
            table.copy_(rows)

    def configure(self, clip: float, value_clip: float, entropy: float, value: float, max_norm: float) -> None:
        self._settings.copy_(torch.tensor([clip, value_clip, entropy, value, max_norm]))

    def measure(self, indices: Tensor, normalise: bool, clip_values: bool) -> Tensor:
        """Compute the gradients for these rows of the rollout, and return their `FIGURES`."""
        rows = indices.shape[0]
        self._picked[:rows] = indices
        return self._measure(rows, normalise and rows > 1, clip_values).clone()

    @torch.inference_mode()
    def _sample(self) -> Tensor:
        return self._distribution.sample(self._actor.forward(self._seen)[0])

    @torch.inference_mode()
    def _gradients(self, rows: int, normalise: bool, clip_values: bool) -> Tensor:
        picked = self._picked[:rows]
        observations, actions, scalars = (table.index_select(0, picked) for table in self._rollout)
        old_log_prob, old_value, advantage, returns = scalars.chunk(4, 1)
        share = self._one / rows
        if normalise:
            advantage = advantage - advantage.mean()
            spread = torch.linalg.vector_norm(advantage)
            advantage.div_(torch.add(self._one * 1e-8, spread, alpha=(rows - 1) ** -0.5))

        # Policy: the clipped surrogate has a gradient only where the unclipped term is the lower.
        log_prob, entropy = self._distribution.evaluate(self._actor.forward(observations)[0], actions)
        log_ratio = log_prob.sub_(old_log_prob)
        ratio = log_ratio.exp()
        bounded = ratio.clamp(self._one - self._clip, self._one + self._clip)
        cost = advantage.neg()
        plain, clipped = ratio * cost, bounded * cost
        policy_loss = torch.maximum(plain, clipped)
        log_prob_grad = (plain * (plain >= clipped)).mul_(share)
        self._actor.backward(self._distribution.backward(log_prob_grad, self._entropy_weight)[None])

        # Value: the squared error, of a prediction that may be held near the old one.
        value = self._critic.forward(observations)[0]
        if clip_values:
            held = value.clamp(old_value - self._value_clip, old_value + self._value_clip)
            error = held - returns
            value_grad = error * (held == value)
        else:
            error = value_grad = value - returns
        value_loss = error * error
        self._critic.backward((value_grad * (share + share).mul_(self._value_weight))[None])

        divergence = (ratio - self._one).sub_(log_ratio)
        by_row = divergence, policy_loss, value_loss, entropy.neg().expand(rows, 1), (bounded != ratio).float()
        return torch.stack(by_row).sum((1, 2)).mul_(share)

    @torch.inference_mode()
    def _step(self) -> None:
        self._weights.clip_grads(self._max_norm)
        self._adam.step()
