"""PPO's arithmetic: its action distributions, a rollout's updates, and one exploring action."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.utils import explained_variance
from torch import Tensor
from torch.nn import functional

from ....ae.device import Graphed
from ..on_policy import OnPolicyLearner
from .mlp import FlatAdam, FlatParameters, Mlp, parameter_groups, stages

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# What `_update` returns, under SB3's log names.
FIGURES = "approx_kl", "policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction"

# Each distribution takes the action net's `output` (rows, width), and has the same four methods:
#   sample(output) -> actions (rows, action_dim)
#   encode(actions) -> actions as `evaluate` takes them
#   evaluate(output, encoded) -> log-probabilities (rows, 1), and the mean entropy
#   backward(log_prob_grad, entropy_weight) -> the output's gradient, for the latest `evaluate`, of a loss
#       with that gradient in the log-probabilities, less entropy_weight times the mean entropy


class Gaussian:
    def __init__(self, log_std: Tensor, flat: FlatParameters) -> None:
        self._log_std, self._log_std_grad = flat.stacked([log_std], -1)

    def sample(self, output: Tensor) -> Tensor:
        return torch.addcmul(output, torch.randn_like(output), self._log_std.exp())

    def encode(self, actions: Tensor) -> Tensor:
        return actions.float()

    def evaluate(self, output: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        self._std = self._log_std.exp()
        self._noise = (encoded - output).div_(self._std)
        self._squares = self._noise * self._noise
        log_scale = (self._log_std + LOG_ROOT_TWO_PI).sum()
        log_prob = torch.sub(log_scale.neg(), self._squares.sum(1, keepdim=True), alpha=0.5)
        return log_prob, log_scale + 0.5 * output.shape[1]

    def backward(self, log_prob_grad: Tensor, entropy_weight: Tensor) -> Tensor:
        by_row = self._squares.mul_(log_prob_grad).sub_(log_prob_grad)
        torch.sub(by_row.sum(0), entropy_weight, out=self._log_std_grad)
        return self._noise.div_(self._std).mul_(log_prob_grad)


class Categorical:
    """One or several independent choices."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes

    def sample(self, output: Tensor) -> Tensor:
        # The largest logit after Gumbel noise is an exact sample, and needs no softmax.
        noisy = output - torch.rand_like(output).log_().neg_().log_()
        return _joined([part.argmax(1, keepdim=True) for part in noisy.split_with_sizes(self._sizes, 1)])

    def encode(self, actions: Tensor) -> Tensor:
        columns = zip(actions.long().unbind(1), self._sizes, strict=True)
        return _joined([functional.one_hot(column, size) for column, size in columns]).float()

    def evaluate(self, output: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        logs = _joined([part.log_softmax(1) for part in output.split_with_sizes(self._sizes, 1)])
        self._chosen, self._chances = encoded, logs.exp()
        self._terms = self._chances * logs
        return (logs * encoded).sum(1, keepdim=True), self._terms.sum().div_(-output.shape[0])

    def backward(self, log_prob_grad: Tensor, entropy_weight: Tensor) -> Tensor:
        parts = (tensor.split_with_sizes(self._sizes, 1) for tensor in (self._terms, self._chances))
        for terms, chances in zip(*parts, strict=True):
            terms.addcmul_(chances, terms.sum(1, keepdim=True), value=-1)
        grad = (self._chosen - self._chances).mul_(log_prob_grad)
        return grad.addcmul_(self._terms, entropy_weight, value=1 / grad.shape[0])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class PpoLearner(OnPolicyLearner):
    """Trains a stock PPO model's networks in place, with the same losses and gradients as its own `train`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, policy, device = self.model, self.model.policy, self.model.device
        actor = stages([*policy.mlp_extractor.policy_net, policy.action_net])
        critic = stages([*policy.mlp_extractor.value_net, policy.value_net])
        log_std = [[parameter] for parameter in policy.parameters(recurse=False)]
        self._weights = FlatParameters([*parameter_groups([*actor, *critic]), *log_std])
        self._actor, self._critic = Mlp(actor, self._weights), Mlp(critic, self._weights)
        self._distribution = (
            Categorical(list(self._classes)) if self._classes else Gaussian(policy.log_std, self._weights)
        )
        self._adam = FlatAdam(policy.optimizer, self._weights)
        self._optimisers = [self._adam]

        size = model.n_steps * model.n_envs
        # The observations, the encoded actions, and (log-probability, advantage, return).
        widths = policy.features_dim, actor[-1][0].out_features, 3
        self._rollout = [torch.zeros(size, width, device=device) for width in widths]
        self._picked = torch.zeros(size, dtype=torch.int64, device=device)
        # Python numbers as operands are slower.
        numbers = 1.0, model.clip_range(1.0), model.ent_coef, model.vf_coef
        self._one, self._clip, self._entropy_weight, self._value_weight = torch.tensor(numbers, device=device).unbind()
        self._seen = torch.zeros(model.n_envs, policy.features_dim, device=device)
        self._graphed_update = Graphed(self._update, device)
        self._graphed_act = Graphed(lambda: self._distribution.sample(self._actor.forward(self._seen)[0]), device)

    @torch.inference_mode()
    def _explore(self, inputs: NDArray[Any]) -> NDArray[Any]:
        self._seen.copy_(torch.from_numpy(inputs))
        return self._graphed_act().cpu().numpy()

    @torch.inference_mode()
    def _learn(self) -> None:
        model, buffer = self.model, self.model.rollout_buffer
        columns = np.stack((buffer.log_probs, buffer.advantages, buffer.returns), -1)
        # In SB3's order: one env after another.
        observations, actions, scalars = (
            torch.from_numpy(buffer.swap_and_flatten(array)) for array in (buffer.observations, buffer.actions, columns)
        )
        for table, rows in zip(self._rollout, (observations, self._distribution.encode(actions), scalars), strict=True):
            table.copy_(rows)
        measured = []
        for _ in range(model.n_epochs):
            order = torch.from_numpy(np.random.permutation(len(self._picked))).to(model.device)
            for indices in order.split(model.batch_size):
                self._picked[: len(indices)] = indices
                measured.append(self._graphed_update(len(indices)).clone())
        model._n_updates += model.n_epochs
        table = dict(zip(FIGURES, torch.stack(measured).cpu().numpy().T, strict=True))
        losses = table["policy_gradient_loss"] + model.ent_coef * table["entropy_loss"]
        figures = {name: column.mean() for name, column in table.items()} | {
            "loss": (losses + model.vf_coef * table["value_loss"])[-1],
            "approx_kl": table["approx_kl"][-len(measured) // model.n_epochs :].mean(),
            "explained_variance": explained_variance(buffer.values.ravel(), buffer.returns.ravel()),
            "clip_range": self._clip,
        }
        for name, value in (figures | ({} if self._classes else {"std": model.policy.log_std.exp().mean()})).items():
            model.logger.record(f"train/{name}", float(value))

    def _update(self, rows: int) -> Tensor:
        picked = self._picked[:rows]
        observations, actions, scalars = (table.index_select(0, picked) for table in self._rollout)
        old_log_prob, advantage, returns = scalars.chunk(3, 1)
        share = self._one / rows
        if rows > 1:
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

        # Value: the squared error.
        error = self._critic.forward(observations)[0] - returns
        value_loss = error * error
        self._critic.backward((error * (share + share).mul_(self._value_weight))[None])
        self._weights.clip_grads(self.model.max_grad_norm)
        self._adam.step()

        divergence = (ratio - self._one).sub_(log_ratio)
        by_row = divergence, policy_loss, value_loss, entropy.neg().expand(rows, 1), (bounded != ratio).float()
        return torch.stack(by_row).sum((1, 2)).mul_(share)
