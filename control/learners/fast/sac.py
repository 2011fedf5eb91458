"""SAC's arithmetic: one update, and one exploring action."""

from typing import Any

import torch
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import Tensor

from ...replay.replay import Batch
from .distributions import LOG_ROOT_TWO_PI
from .flat import FlatAdam, FlatParameters
from .mlp import Mlp, network, parameter_groups, stages
from .off_policy import FastOffPolicy

# SB3 adds this inside the logarithm of tanh's slope.
_EPSILON = 1e-6


class SacLearner(FastOffPolicy):
    FIGURES = "ent_coef", "actor_loss", "critic_loss", "ent_coef_loss"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.model
        actor = [*stages(model.actor.latent_pi), (model.actor.mu, model.actor.log_std)]
        self._actor = Mlp(actor, FlatParameters(parameter_groups(actor)))
        self._critics, self._targets = network(*model.critic.q_networks), network(*model.critic_target.q_networks)
        self._members = torch.arange(model.critic.n_critics, device=model.device).view(-1, 1, 1)
        self._actor_adam = FlatAdam(model.actor.optimizer, self._actor.flat)
        self._critic_adam = FlatAdam(model.critic.optimizer, self._critics.flat)
        temperature = FlatParameters([[model.log_ent_coef]])
        self._log_alpha, self._log_alpha_grad = temperature.stacked([model.log_ent_coef])
        self._alpha_adam = FlatAdam(model.ent_coef_optimizer, temperature)
        self._optimisers = [self._actor_adam, self._critic_adam, self._alpha_adam]

    def _policy(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Sample actions, tanh(mean + offset) with offset = std * noise, and return what their gradient needs."""
        mean, raw_log_std = self._actor.forward(observations)[0].chunk(2, 1)
        log_std = raw_log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
        noise = torch.randn_like(log_std)
        offset = log_std.exp().mul_(noise)
        return (mean + offset).tanh_(), noise, offset, log_std, raw_log_std

    def _act(self) -> Tensor:
        return self._policy(self._seen)[0]

    def _update(self, batch: Batch, *variant: Any) -> None:
        # One pass of the actor serves the first observations and the last. A sample's entropy is -log(density).
        both, taken, returns, discounts = batch
        rows = len(taken)
        actions, noise, offset, log_std, raw_log_std = self._policy(both)
        slope = torch.addcmul(self._one, actions, actions, value=-1)
        padded_slope = slope.add(self._one, alpha=_EPSILON)
        surprise = padded_slope.log().add_(log_std).addcmul_(noise, noise, value=0.5)
        entropy, next_entropy = surprise.add_(self._one, alpha=LOG_ROOT_TWO_PI).sum(1, keepdim=True).chunk(2)
        proposed, following = torch.cat((both, actions), 1).chunk(2)
        mean_entropy = entropy.mean()

        # Temperature. This update goes on with the value from before the step.
        alpha = self._log_alpha.exp()
        torch.sub(mean_entropy, self._one, alpha=self.model.target_entropy, out=self._log_alpha_grad)
        alpha_loss = self._log_alpha * self._log_alpha_grad
        self._alpha_adam.step()

        # Critics: half the squared error against the soft n-step return.
        next_value = self._targets.forward(following).amin(0).addcmul_(next_entropy, alpha)
        target = next_value.mul_(discounts).add_(returns)
        error = self._critics.forward(torch.cat((both[:rows], taken), 1)).sub_(target)
        share = self._one / rows
        error_grad = error * share
        critic_loss = torch.dot(error.view(-1), error_grad.view(-1)).mul_(0.5)
        self._critics.backward(error_grad)
        self._critic_adam.step()

        # Actor: maximise the lowest critic's value plus alpha times the entropy.
        value, lowest = self._critics.forward(proposed).min(0)
        actor_loss = value.mean().addcmul_(mean_entropy, alpha).neg_()
        action_grad = self._critics.input_grad((lowest == self._members) * share, both.shape[1]).neg_()
        entropy_weight = alpha * share
        action_grad.addcmul_(actions[:rows] / padded_slope[:rows], entropy_weight, value=2)
        mean_grad = action_grad.mul_(slope[:rows])
        log_std_grad = (mean_grad * offset[:rows]).sub_(entropy_weight).mul_((log_std == raw_log_std)[:rows])
        self._actor.backward(torch.cat((mean_grad, log_std_grad), 1)[None])
        self._actor_adam.step()

        self._targets.flat.values.lerp_(self._critics.flat.values, self.model.tau)
        self._note(alpha, actor_loss, critic_loss, alpha_loss)
