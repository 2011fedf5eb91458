"""The arithmetic of SAC, TD3, DDPG and DQN: one update, and one exploring action."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from numpy.typing import NDArray
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import Tensor

from ....ae.device import Graphed
from ...replay.replay import Batch
from ..off_policy import OffPolicyLearner
from .mlp import FlatAdam, FlatParameters, Mlp, network, parameter_groups, stages
from .ppo import LOG_ROOT_TWO_PI

# SB3 adds this inside the logarithm of tanh's slope.
_EPSILON = 1e-6


class FastOffPolicy(OffPolicyLearner):
    """Trains a stock model's networks in place, with the same losses and gradients as its own `train`."""

    # What `_note` is given, under SB3's log names.
    FIGURES: tuple[str, ...]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, device = self.model, self.model.device
        # Each figure's sum, and then the number of updates that gave it.
        self._totals = torch.zeros(2, len(self.FIGURES), device=device)
        self._seen = torch.zeros(model.n_envs, *model.observation_space.shape, device=device)
        # A Python number as an operand is wrapped in a new tensor on every call, which triples a small op's time.
        self._one = torch.ones((), device=device)
        self._batch: Batch | None = None
        self._graphed_update = Graphed(lambda *variant: self._update(self._batch, *variant), device)  # pyright: ignore[reportArgumentType]
        self._graphed_act = Graphed(self._act, device)

    @abstractmethod
    def _update(self, batch: Batch, *variant: Any) -> None: ...

    def _variant(self) -> tuple[Hashable, ...]:
        """What sets the next update apart from others. Each gets a CUDA graph of its own."""
        return ()

    @abstractmethod
    def _act(self) -> Tensor:
        """The policy's actions for `_seen`."""

    @torch.inference_mode()
    def _explore(self, inputs: NDArray[Any]) -> NDArray[Any]:
        self._seen.copy_(torch.from_numpy(inputs))
        return self._graphed_act().cpu().numpy()

    @torch.inference_mode()
    def _learn(self, batches: Batch) -> None:
        for batch in batches.each():
            if self._batch is None or not self._one.is_cuda:
                self._batch = batch
            else:
                # A CUDA graph reads the same memory every time.
                torch._foreach_copy_(self._batch, batch)  # pyright: ignore[reportPrivateImportUsage]
            self.model._n_updates += 1
            self._graphed_update(*self._variant())

    def _note(self, *figures: Tensor) -> None:
        """Add an update's first figures to the totals."""
        noted = torch.stack((*figures, *[self._one] * len(figures))).view(2, -1)
        (self._totals if len(figures) == len(self.FIGURES) else self._totals[:, : len(figures)]).add_(noted)

    def figures(self) -> dict[str, float]:
        for name, total, count in zip(self.FIGURES, *self._totals.tolist(), strict=True):
            if count:
                self.model.logger.record(f"train/{name}", total / count)
        self._totals.zero_()
        return super().figures()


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
