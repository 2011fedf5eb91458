"""Finds out whether an agent's actions depend on its images."""

import torch
from torch import Tensor

from ...data.envs.player import Reply
from .agent import Agent, Pilot

_KEPT = 512
# Of the action range, or of all discrete decisions.
_NOTICEABLE = 0.005


class ImageUse:
    """Keeps an even sample of the policy's inputs, then gives each one another moment's images."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._inputs: list[Tensor] = []
        self._seen, self._every = 0, 1

    def watch(self, episode: int, worker: int, reply: Reply, pilot: Pilot) -> None:
        if self._seen % self._every == 0:
            self._inputs.append(pilot.inputs)
            if len(self._inputs) == 2 * _KEPT:
                self._inputs, self._every = self._inputs[::2], 2 * self._every
        self._seen += 1

    def uses_images(self) -> bool:
        policy, images = self._agent.policy, self._agent.policy_input.from_images
        inputs = torch.cat(self._inputs)
        others = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))]
        memory = policy.initial_memory(len(inputs))
        before, after = (policy(rows, memory)[0] for rows in (inputs, torch.where(images, others, inputs)))
        change = (before != after).float() if policy.head == "argmax" else (before - after).abs() / 2
        return bool(change.amax(1).mean() > _NOTICEABLE)
