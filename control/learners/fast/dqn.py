"""DQN's arithmetic."""

from typing import Any

from torch import Tensor

from ...replay.replay import Batch
from .flat import FlatAdam
from .mlp import network
from .off_policy import FastOffPolicy


class DqnLearner(FastOffPolicy):
    FIGURES = ("loss",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.model
        self._values, self._target = network(model.q_net.q_net), network(model.q_net_target.q_net)
        self._optimisers = [FlatAdam(model.policy.optimizer, self._values.flat)]

    def _follow(self) -> None:
        self._target.flat.values.lerp_(self._values.flat.values, self.model.tau)

    def _act(self) -> Tensor:
        return self._values.forward(self._seen)[0].argmax(1)

    def _update(self, batch: Batch, *variant: Any) -> None:
        both, taken, returns, discounts = batch
        rows = len(taken)
        before, after = both.chunk(2)
        target = self._target.forward(after)[0].amax(1, keepdim=True).mul_(discounts).add_(returns)
        values, taken = self._values.forward(before), taken.long()
        error = values[0].gather(1, taken).sub_(target)
        # The Huber loss is slope * (error - slope / 2), with the slope clipped at 1.
        slope = error.clamp(-1, 1)
        self._note(error.sub_(slope, alpha=0.5).mul_(slope).mean())
        self._values.backward(values.zero_().scatter_(2, taken[None], slope.div_(rows)[None]))
        self._values.flat.clip_grads(self.model.max_grad_norm)
        self._optimisers[0].step()
