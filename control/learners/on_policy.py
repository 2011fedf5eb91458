"""Stock PPO, A2C and recurrent PPO, learning from the newest rows of our replay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..agent.policy import Policy
from ..config.settings import Settings
from ..replay.replay import Replay, Rows
from .learner import Decisions
from .sb3_learner import Sb3Learner


class Rollout(NamedTuple):
    """Each is (steps, envs, ...). `actions` are as they were drawn, before clipping."""

    inputs: NDArray[Any]
    actions: NDArray[Any]
    rewards: NDArray[Any]
    next_inputs: NDArray[Any]
    terminal: NDArray[np.bool_]
    # Whether the step opened its episode.
    opens: NDArray[np.bool_]
    # What the policy remembered before each step, if it is recurrent.
    memories: list[Any]


class OnPolicyLearner(Sb3Learner):
    """Values and log-probabilities are computed in one batch, when a rollout is complete.

    The update then runs while the envs step, so a rollout's first action comes from the weights before it.
    """

    def __init__(self, model: Any, settings: Settings, classes: Sequence[int]) -> None:
        super().__init__(model, settings, classes)
        self._memory: Any = None
        self._forget_rollout()

    def _forget_rollout(self) -> None:
        self._slots: list[Rows] = []
        self._actions: list[NDArray[Any]] = []
        self._memories: list[Any] = []

    def sample(self, replay: Replay, decisions: float) -> Rollout | None:
        rollout = None
        if len(self._actions) == self.model.n_steps:
            slots = np.array(self._slots)
            reached = replay.following[slots]
            rollout = Rollout(
                replay.inputs[slots],
                np.array(self._actions),
                replay.rewards[reached] * replay.scale.value(),
                replay.inputs[reached],
                replay.terminal[reached],
                replay.previous[slots] == slots,
                self._memories,
            )
            self._forget_rollout()
        self._slots.append(replay.latest)
        self._opens = replay.previous[replay.latest] == replay.latest
        return rollout

    def act(self, inputs: NDArray[Any]) -> Decisions:
        self._actions.append(actions := self._explore(inputs).reshape(len(inputs), -1))
        self._count_step()
        return Decisions(actions if self._classes else actions.clip(-1, 1), np.zeros(len(inputs), bool))

    @torch.no_grad()
    def _explore(self, inputs: NDArray[Any]) -> NDArray[Any]:
        self.model.policy.set_training_mode(False)
        if self._sde_due():
            self.model.policy.reset_noise(len(inputs))
        return self._draw(self._tensor(inputs)).cpu().numpy()

    def _draw(self, inputs: Tensor) -> Tensor:
        return self.model.policy._predict(inputs)

    def _appraise(self, inputs: Tensor, actions: Tensor, following: Tensor, memories: list[Any]) -> Sequence[Tensor]:
        """The values and log-probabilities of these steps, and the values of what they led to."""
        return *self.model.policy.evaluate_actions(inputs, actions)[:2], self.model.policy.predict_values(following)

    def update(self, sampled: Rollout | None) -> None:
        if sampled is None:
            return
        model, buffer = self.model, self.model.rollout_buffer
        buffer.reset()
        inputs, actions, following = (
            self._tensor(part).flatten(0, 1) for part in (sampled.inputs, sampled.actions, sampled.next_inputs)
        )
        with torch.no_grad():
            actions = actions if model.action_space.shape else actions.flatten()
            appraised = self._appraise(inputs, actions, following, sampled.memories)
        buffer.values, buffer.log_probs, later = (part.view(sampled.rewards.shape).cpu().numpy() for part in appraised)
        # Generalised advantage estimation. A truncated episode is paid its last state's value.
        buffer.advantages = sampled.rewards + model.gamma * later * ~sampled.terminal - buffer.values
        carried = model.gamma * model.gae_lambda * ~sampled.opens
        for step in range(len(later) - 1, 0, -1):
            buffer.advantages[step - 1] += carried[step] * buffer.advantages[step]
        buffer.returns = buffer.advantages + buffer.values
        buffer.observations[:], buffer.actions[:] = sampled.inputs, sampled.actions
        buffer.episode_starts[:], buffer.full = sampled.opens, True
        self._learn()

    def _learn(self) -> None:
        self.model.train()

    def policy(self) -> Policy:
        policy, gates = self.model.policy, None
        if lstm := getattr(policy, "lstm_actor", None):
            gates = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1), lstm.bias_ih_l0 + lstm.bias_hh_l0
        layers = *policy.mlp_extractor.policy_net, policy.action_net
        return self._export(layers, "argmax" if self._classes else "clip", gates)

    def _answers(self, inputs: Tensor, actions: Tensor) -> list[Tensor]:
        acting, judging = self.model.policy.mlp_extractor(inputs)
        return [self.model.policy.action_net(acting), self.model.policy.value_net(judging)]

    def distil(self, before: NDArray[Any], after: NDArray[Any]) -> None:
        super().distil(before, after)
        self._forget_rollout()


class RecurrentLearner(OnPolicyLearner):
    """A memory is the hidden and cell states of the actor's LSTM and of the critic's, as (2, 2, 1, envs, n)."""

    def _states(self, memory: Tensor) -> Any:
        return type(self.model._last_lstm_states)(*map(tuple, memory))

    def _draw(self, inputs: Tensor) -> Tensor:
        if self._memory is None:
            self._memory = torch.stack([torch.stack(pair) for pair in self.model._last_lstm_states])
        self._memories.append(self._memory * self._tensor(~self._opens)[:, None])
        actions, _, _, states = self.model.policy(inputs, self._states(self._memories[-1]), 0 * inputs[:, 0])
        self._memory = torch.stack([torch.stack(pair) for pair in states])
        return actions

    def _appraise(self, inputs: Tensor, actions: Tensor, following: Tensor, memories: list[Any]) -> Sequence[Tensor]:
        policy, buffer, none = self.model.policy, self.model.rollout_buffer, 0 * inputs[:, 0]
        (buffer.hidden_states_pi, buffer.cell_states_pi), (buffer.hidden_states_vf, buffer.cell_states_vf) = (
            torch.stack(memories, 2).cpu().numpy()
        )
        # Each step is a sequence of its own, as its memory is known.
        states = self._states(torch.cat(memories, 3))
        later = policy.predict_values(following, policy(inputs, states, none, deterministic=True)[3].vf, none)
        return *policy.evaluate_actions(inputs, actions, states, none)[:2], later

    def _answers(self, inputs: Tensor, actions: Tensor) -> list[Tensor]:
        """Inputs reach the networks through the gates alone."""
        lstms = self.model.policy.lstm_actor, self.model.policy.lstm_critic
        return [F.linear(inputs, lstm.weight_ih_l0, lstm.bias_ih_l0) for lstm in lstms]
