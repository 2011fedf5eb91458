"""PPO's action distributions, each with the gradient of its log-probability and entropy written out."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .flat import FlatParameters

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

# Each class below takes the action net's `output` (rows, width), and has the same four methods:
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
