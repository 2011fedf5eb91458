"""DQN's arithmetic."""

from stable_baselines3 import DQN
from torch import Tensor

from .adam import FlatAdam
from .mlp import network
from .replay import Replay
from .replay_learner import ReplayLearner


class DqnLearner(ReplayLearner):
    def __init__(self, model: DQN, replay: Replay) -> None:
        super().__init__(model, replay, "loss")
        self._values, self._target = network(model.q_net.q_net), network(model.q_net_target.q_net)
        self.optimisers = [FlatAdam(model.policy.optimizer, self._values.flat)]

    def follow(self, tau: float) -> None:
        """Move the target network towards the one that learns."""
        self._target.flat.values.lerp_(self._values.flat.values, tau)

    def _act(self) -> Tensor:
        return self._values.forward(self._seen)[0].argmax(1)

    def _update(self, rows: int, max_grad_norm: float, reward_scale: float) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        both, taken, returns, discounts = self._replay.draw(rows)
        before, after = both.chunk(2)
        target = self._target.forward(after)[0].amax(1, keepdim=True).mul_(discounts).add_(returns, alpha=reward_scale)
        values, taken = self._values.forward(before), taken.long()
        error = values[0].gather(1, taken).sub_(target)
        # The Huber loss is slope * (error - slope / 2), with the slope clipped at 1.
        slope = error.clamp(-1, 1)
        self._note(error.sub_(slope, alpha=0.5).mul_(slope).mean())
        self._values.backward(values.zero_().scatter_(2, taken[None], slope.div_(rows)[None]))
        self._values.flat.clip_grads(max_grad_norm)
        self.optimisers[0].step()
