"""A trained policy, reduced to what acting needs: a plain MLP."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .settings import Activation

Head = Literal["tanh", "clip", "argmax"]


class Policy(nn.Module):
    """The greedy choice for each row of inputs. `classes` gives the choices on each axis, for "argmax"."""

    def __init__(
        self, layers: Sequence[tuple[Tensor, Tensor]], activation: Activation, head: Head, classes: Sequence[int]
    ) -> None:
        super().__init__()
        self.layers = [(weight.detach().cpu().clone(), bias.detach().cpu().clone()) for weight, bias in layers]
        self.activation: Activation = activation
        self.head: Head = head
        self._classes = list(classes)

    def forward(self, inputs: Tensor) -> Tensor:
        activate = torch.relu if self.activation == "relu" else torch.tanh
        for weight, bias in self.layers[:-1]:
            inputs = activate(F.linear(inputs, weight, bias))
        outputs = F.linear(inputs, *self.layers[-1])
        if self.head == "argmax":
            return torch.stack([scores.argmax(1) for scores in outputs.split(self._classes, 1)], 1)
        return outputs.tanh() if self.head == "tanh" else outputs.clamp(-1, 1)

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for layer in self.layers for tensor in layer)
