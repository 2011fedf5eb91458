"""Forward and backward passes of stacked MLPs, written out so that no autograd graph is built.

Tensors are (members, rows, width): twin critics are two members, and take one batched product a layer.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .flat import FlatParameters

# One layer's module from each member. With fewer members than modules, Linear outputs lie side by side.
Stage = Sequence[Any]

_aten = torch.ops.aten


def stages(*members: Any) -> list[Stage]:
    """Pair up the layers of networks that have the same shape."""
    return list(zip(*members, strict=True))


def parameter_groups(layers: Sequence[Stage]) -> list[list[Tensor]]:
    """List the layers' parameters as `FlatParameters` must group them for `Mlp`."""
    return [[getattr(module, name) for module in stage] for stage in layers for name, _ in stage[0].named_parameters()]


def _scratch(like: Tensor, width: int) -> Callable[[int], Tensor]:
    """One reused buffer for each number of rows: large allocations cost page faults on every update."""
    return cache(lambda rows: like.new_empty(len(like), rows, width))


def _first(saved: Tensor, rows: int) -> Tensor:
    return saved if saved.shape[1] == rows else saved[:, :rows]


class _Linear:
    def __init__(self, stage: Stage, flat: FlatParameters, members: int) -> None:
        width = stage[0].in_features
        self.weight, self._weight_grad = flat.stacked([module.weight for module in stage], members, -1, width)
        self._bias, self._bias_grad = flat.stacked([module.bias for module in stage], members, 1, -1)
        self._transposed = self.weight.mT
        self._output = _scratch(self.weight, self.weight.shape[1])
        self._input_grad = _scratch(self.weight, width)
        # With one output the product is an outer one, which broadcasting does in a third of the time.
        self._product = torch.mul if self.weight.shape[1] == 1 else torch.bmm

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        return torch.baddbmm(self._bias, x, self._transposed, out=self._output(x.shape[1]))

    def weight_grads(self, grad: Tensor) -> None:
        torch.bmm(grad.mT, _first(self._x, grad.shape[1]), out=self._weight_grad)
        torch.sum(grad, 1, keepdim=True, out=self._bias_grad)

    def backward(self, grad: Tensor, weights: bool) -> Tensor:
        if weights:
            self.weight_grads(grad)
        return self._product(grad, self.weight, out=self._input_grad(grad.shape[1]))


class _LayerNorm:
    def __init__(self, stage: Stage, flat: FlatParameters, members: int) -> None:
        self._gain, self._gain_grad = flat.stacked([module.weight for module in stage], members, 1, -1)
        self._bias, self._bias_grad = flat.stacked([module.bias for module in stage], members, 1, -1)
        self._shape, self._eps = stage[0].normalized_shape, stage[0].eps
        # The kernel cannot take a gain for each member, and on a CPU it is twice as slow with none at all.
        self._identity = self._gain.new_ones(self._shape), self._gain.new_zeros(self._shape)
        self._output = _scratch(self._gain, *self._shape)

    def forward(self, x: Tensor) -> Tensor:
        normal, mean, inverse_std = torch.native_layer_norm(x, self._shape, *self._identity, self._eps)
        self._saved = x, normal, mean, inverse_std
        return torch.addcmul(self._bias, normal, self._gain, out=self._output(x.shape[1]))

    def backward(self, grad: Tensor, weights: bool) -> Tensor:
        x, normal, mean, inverse_std = (_first(saved, grad.shape[1]) for saved in self._saved)
        if weights:
            torch.sum(normal.mul_(grad), 1, keepdim=True, out=self._gain_grad)
            torch.sum(grad, 1, keepdim=True, out=self._bias_grad)
        return _aten.native_layer_norm_backward.default(
            grad.mul_(self._gain), x, self._shape, mean, inverse_std, *self._identity, (True, False, False)
        )[0]


class _ReLU:
    def forward(self, x: Tensor) -> Tensor:
        self._y = x.relu_()
        return x

    def backward(self, grad: Tensor, weights: bool) -> Tensor:
        return _aten.threshold_backward.grad_input(grad, _first(self._y, grad.shape[1]), 0, grad_input=grad)


class _Tanh:
    _MINUS_ONE = torch.tensor(-1.0)
    # From this size on, a CPU gets tanh sooner as 2 sigmoid(2x) - 1, in spite of the two extra passes.
    _LARGE = 2048

    def forward(self, x: Tensor) -> Tensor:
        self._y = x
        if x.is_cuda or x.numel() < self._LARGE:
            return x.tanh_()
        return torch.add(self._MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)

    def backward(self, grad: Tensor, weights: bool) -> Tensor:
        return _aten.tanh_backward.grad_input(grad, _first(self._y, grad.shape[1]), grad_input=grad)


_WEIGHTED = {nn.Linear: _Linear, nn.LayerNorm: _LayerNorm}
ACTIVATIONS = {nn.ReLU: _ReLU, nn.Tanh: _Tanh}


class Mlp:
    """Networks of one shape, which begin with a Linear layer and share their input.

    A backward pass belongs to the latest forward pass, and may cover only its first rows.
    Results live in reused buffers.
    """

    def __init__(self, layers: Sequence[Stage], flat: FlatParameters, members: int = 1) -> None:
        self.members, self.flat = members, flat
        self._entry = _Linear(layers[0], flat, self.members)
        self._rest = [
            _WEIGHTED[kind](stage, flat, self.members) if (kind := type(stage[0])) in _WEIGHTED else ACTIVATIONS[kind]()
            for stage in layers[1:]
        ]

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, inputs) to (members, rows, outputs)."""
        x = self._entry.forward(x.expand(self.members, -1, -1))
        for layer in self._rest:
            x = layer.forward(x)
        return x

    def backward(self, grad: Tensor) -> None:
        """Overwrite the parameters' gradients, given the output's."""
        self._entry.weight_grads(self._descend(grad, weights=True))

    def input_grad(self, grad: Tensor, start: int) -> Tensor:
        """The gradient (rows, inputs - start) of the input's last columns. Parameters' gradients are left alone."""
        return torch.bmm(self._descend(grad, weights=False), self._entry.weight[:, :, start:]).sum(0)

    def _descend(self, grad: Tensor, weights: bool) -> Tensor:
        for layer in reversed(self._rest):
            grad = layer.backward(grad, weights)
        return grad


def network(*members: Any) -> Mlp:
    """Take over stock networks of one shape, in a buffer of their own."""
    layers = stages(*members)
    return Mlp(layers, FlatParameters(parameter_groups(layers)), len(members))
