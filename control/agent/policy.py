"""A trained policy, reduced to what acting needs: a plain MLP, behind an LSTM if it is recurrent."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ae.onnx_runtime import onnx_graph
from ..config.settings import Activation

Head = Literal["tanh", "clip", "argmax"]
Layer = tuple[Tensor, Tensor]


def _copy(layer: Layer) -> Layer:
    return layer[0].detach().cpu().clone(), layer[1].detach().cpu().clone()


class Policy(nn.Module):
    """The greedy choice for each row of inputs. `classes` gives the choices on each axis, for "argmax".

    `lstm` is the weight and bias that map inputs and hidden state, side by side, to the gates i, f, g and o.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        activation: Activation,
        head: Head,
        classes: Sequence[int],
        lstm: Layer | None = None,
    ) -> None:
        super().__init__()
        self.layers = [_copy(layer) for layer in layers]
        self.lstm = lstm and _copy(lstm)
        self._hidden = len(lstm[1]) // 4 if lstm else 0
        self.input_size = (lstm or layers[0])[0].shape[1] - self._hidden
        self.activation: Activation = activation
        self.head: Head = head
        self._classes = list(classes)

    def initial_memory(self, count: int) -> Tensor:
        """The LSTM's hidden and cell state, side by side; empty without one."""
        return torch.zeros(count, 2 * self._hidden)

    def forward(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self.lstm:
            hidden, cell = memory.chunk(2, 1)
            admit, keep, news, show = F.linear(torch.cat([inputs, hidden], 1), *self.lstm).chunk(4, 1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
            inputs = show.sigmoid() * cell.tanh()
            memory = torch.cat([inputs, cell], 1)
        outputs = self._outputs(inputs)
        if self.head == "argmax":
            return torch.stack([scores.argmax(1) for scores in outputs.split(self._classes, 1)], 1), memory
        return outputs.tanh() if self.head == "tanh" else outputs.clamp(-1, 1), memory

    def _outputs(self, inputs: Tensor) -> Tensor:
        activate = torch.relu if self.activation == "relu" else torch.tanh
        for weight, bias in self.layers[:-1]:
            inputs = activate(F.linear(inputs, weight, bias))
        return F.linear(inputs, *self.layers[-1])

    def margin(self, inputs: Tensor, memory: Tensor) -> float:
        """The narrowest lead of a chosen class, as a share of the scores' size. `memory` is what `forward` gave."""
        outputs = self._outputs(memory[:, : self._hidden] if self.lstm else inputs)
        best = [scores.topk(2).values for scores in outputs.split(self._classes, 1) if scores.shape[1] > 1]
        return float(-torch.cat(best).diff().max() / outputs.abs().max().clamp(min=1))

    def weights(self) -> list[Tensor]:
        return [tensor for layer in (*self.layers, self.lstm or ()) for tensor in layer]

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.weights())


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


class OnnxPolicy:
    """What `policy` computes. It is traced again if its weights are changed, which takes some 20 ms."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._trace()

    def _stamp(self) -> list[tuple[int, int]]:
        return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in self._policy.weights()]

    def _trace(self) -> None:
        width = self._policy.input_size + self._policy.initial_memory(1).numel()
        self._graph = onnx_graph(_Joined(self._policy), torch.zeros(1, width), "The policy")
        # Holding the tensors keeps their ids from being used again.
        self._held, self._traced = self._policy.weights(), self._stamp()

    def __call__(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self._stamp() != self._traced:
            self._trace()
        joined = self._graph.forward(torch.cat([inputs, memory], 1))
        axes = joined.shape[1] - memory.shape[1]
        choice = joined[:, :axes]
        return choice.long() if self._policy.head == "argmax" else choice, joined[:, axes:]
