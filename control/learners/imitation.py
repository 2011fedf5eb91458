"""Learns a policy that does what a recorded driver did."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ...data.envs.actions import ActionMap
from ..agent.policy import Policy
from ..config.settings import ImitationSettings
from ..replay.replay import Replay, Rows
from .learner import Decisions, Learner

_WEIGHT_DECAY = 0.1


def examples(replay: Replay, transitions: Rows) -> tuple[Tensor, Tensor]:
    """What the driver saw, and what it chose."""
    reached = replay.reached(transitions)
    return torch.from_numpy(replay.inputs[replay.previous[reached]]), torch.from_numpy(replay.actions[reached])


class ImitationLearner(Learner):
    """Behaviour cloning on these `transitions`. The policy uses only the `heeded` inputs."""

    def __init__(
        self, transitions: Rows, heeded: Tensor, actions: ActionMap, settings: ImitationSettings, seed: int
    ) -> None:
        self._transitions, self._heeded, self._classes, self._settings = transitions, heeded, actions.classes, settings
        self._rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        widths = [len(heeded), *settings.hidden, sum(actions.classes) or actions.axes]
        self._linears = [nn.Linear(*pair) for pair in pairwise(widths)]
        self._linears[0].weight.data.mul_(heeded)
        self.network = nn.Sequential(*[module for linear in self._linears for module in (linear, nn.ReLU())][:-1])
        self._optimiser = torch.optim.AdamW(
            self.network.parameters(), settings.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )

    def loss(self, inputs: Tensor, wanted: Tensor) -> Tensor:
        outputs = self.network(inputs * self._heeded)
        if not self._classes:
            # Where a driver flicks between extremes, a machine with inertia follows their mean, not their median.
            return F.mse_loss(outputs, wanted)
        pairs = zip(outputs.split(self._classes, 1), wanted.long().unbind(1), strict=True)
        return torch.stack([F.cross_entropy(*pair) for pair in pairs]).sum()

    def sample(self, replay: Replay, decisions: float) -> tuple[Tensor, Tensor]:
        return examples(replay, self._rng.choice(self._transitions, self._settings.batch_size))

    def act(self, inputs: NDArray[Any]) -> Decisions:
        """There is no env to act in."""
        return Decisions(inputs, np.zeros(0, bool))

    def update(self, sampled: tuple[Tensor, Tensor]) -> None:
        inputs, wanted = sampled
        self._optimiser.zero_grad()
        self.loss(inputs + self._settings.noise * torch.randn_like(inputs), wanted).backward()
        self._optimiser.step()

    def policy(self) -> Policy:
        layers = [(linear.weight, linear.bias) for linear in self._linears]
        return Policy(layers, "relu", "argmax" if self._classes else "clip", self._classes)

    def set_progress(self, used: float) -> None:
        self._optimiser.param_groups[0]["lr"] = self._settings.learning_rate * (1 - used)
