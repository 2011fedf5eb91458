"""A policy in ONNX Runtime, so that an agent and its exported file choose the same bits.

In a chaotic env such as CarRacing, a difference in an action's last bit gives another lap and another score.
"""

import torch
from torch import Tensor, nn

from ..ae.quick import quick_graph
from .policy import Policy


class _Joined(nn.Module):
    """Inputs and memory side by side, to the choice and the memory side by side."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, joined: Tensor) -> Tensor:
        if not self.policy.lstm:
            return self.policy(joined, joined)[0].float()
        choice, memory = self.policy(joined[:, : self.policy.input_size], joined[:, self.policy.input_size :])
        return torch.cat([choice.float(), memory], 1)


class QuickPolicy:
    """What `policy` computes. It is traced again if its weights are changed, which takes some 20 ms."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._trace()

    def _weights(self) -> list[Tensor]:
        return [tensor for layer in (*self._policy.layers, self._policy.lstm or ()) for tensor in layer]

    def _stamp(self) -> list[tuple[int, int]]:
        return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in self._weights()]

    def _trace(self) -> None:
        width = self._policy.input_size + self._policy.initial_memory(1).numel()
        self._graph = quick_graph(_Joined(self._policy), torch.zeros(1, width), "The policy")
        # Holding the tensors keeps their ids from being used again.
        self._held, self._traced = self._weights(), self._stamp()

    def __call__(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self._stamp() != self._traced:
            self._trace()
        joined = self._graph.forward(torch.cat([inputs, memory], 1))
        axes = joined.shape[1] - memory.shape[1]
        choice = joined[:, :axes]
        return choice.long() if self._policy.head == "argmax" else choice, joined[:, axes:]
