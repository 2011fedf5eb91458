"""TD3's arithmetic, which is DDPG's too."""

from typing import Any

import torch
from torch import Tensor

from ...replay.replay import Batch
from .flat import FlatAdam
from .mlp import Mlp, network, stages
from .off_policy import FastOffPolicy


class Td3Learner(FastOffPolicy):
    FIGURES = "critic_loss", "actor_loss"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.model
        self._actor, self._target_actor = network(model.actor.mu), network(model.actor_target.mu)
        self._critics, self._targets = network(*model.critic.q_networks), network(*model.critic_target.q_networks)
        self._first_critic = Mlp(stages(model.critic.q_networks[0]), self._critics.flat)
        self._actor_adam = FlatAdam(model.actor.optimizer, self._actor.flat)
        self._critic_adam = FlatAdam(model.critic.optimizer, self._critics.flat)
        self._optimisers = [self._actor_adam, self._critic_adam]

    def _act(self) -> Tensor:
        return self._actor.forward(self._seen)[0].clone()

    def _variant(self) -> tuple[bool]:
        return (self.model._n_updates % self.model.policy_delay == 0,)

    def _update(self, batch: Batch, *variant: Any) -> None:
        (with_actor,), tau = variant, self.model.tau
        noise, clip = self.model.target_policy_noise, self.model.target_noise_clip
        both, taken, returns, discounts = batch
        rows = len(taken)
        before, after = both.chunk(2)
        following = self._target_actor.forward(after)[0]
        if clip:
            following.add_(torch.empty_like(following).normal_(0, noise).clamp_(-clip, clip)).clamp_(-1, 1)
        now, then = torch.cat((both, torch.cat((taken, following))), 1).chunk(2)
        target = self._targets.forward(then).amin(0)
        target.mul_(discounts).add_(returns)
        error = self._critics.forward(now).sub_(target)
        share, flat = self._one / rows, error.view(-1)
        critic_loss = torch.dot(flat, flat).mul_(share)
        self._critics.backward(error.mul_(share + share))
        self._critic_adam.step()
        if not with_actor:
            self._note(critic_loss)
            return

        now[:, both.shape[1] :] = self._actor.forward(before)[0]
        value = self._first_critic.forward(now)
        self._note(critic_loss, value.mean().neg_())
        self._actor.backward(self._first_critic.input_grad(share.neg_().expand(1, rows, 1), both.shape[1])[None])
        self._actor_adam.step()
        self._targets.flat.values.lerp_(self._critics.flat.values, tau)
        self._target_actor.flat.values.lerp_(self._actor.flat.values, tau)
