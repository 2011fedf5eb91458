"""Stacked MLPs with their backward pass written out, so that no autograd graph is built, and Adam for them.

Tensors are (members, rows, width): twin critics are two members, and take one batched product a layer.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# CUDA's kernel gives each 65,536 elements of a tensor to one block, so an undivided buffer leaves the GPU idle.
_CUDA_PIECES = 32
# One layer's module from each member. With fewer members than modules, Linear outputs lie side by side.
Stage = Sequence[Any]
_aten = torch.ops.aten
_CACHE_LINE = 16  # in float32 elements
# A CPU with bfloat16 instructions does a product of this many multiplications in half the time with them, conversions
# included. Only wide hidden layers come to that: inputs, outputs, weights and Adam keep all their digits.
_BFLOAT16_FROM = 1 << 24 if getattr(torch.cpu, "get_capabilities", dict)().get("avx512_bf16") else math.inf
_NARROW = 128


class FlatParameters:
    """Moves parameters into one buffer, and leaves them and their `.grad` as views of it.

    The members of a group lie back to back, so that a group can be used as one stacked tensor.
    """

    def __init__(self, groups: Iterable[Sequence[Tensor]]) -> None:
        self._starts: dict[Tensor, int] = {}
        size = 0
        for group in groups:
            for parameter in group:
                self._starts[parameter] = size
                size += parameter.numel()
            size += -size % _CACHE_LINE
        self.values = torch.zeros(size, device=next(iter(self._starts)).device)
        self.grads = torch.zeros_like(self.values)
        for parameter in self._starts:
            parameter.data = self.part(self.values, parameter).copy_(parameter.detach())
            parameter.grad = self.part(self.grads, parameter)

    def part(self, buffer: Tensor, parameter: Tensor) -> Tensor:
        """View one parameter's share of any buffer that is laid out like `values`."""
        return buffer.narrow(0, self._starts[parameter], parameter.numel()).view(parameter.shape)

    def stacked(self, group: Sequence[Tensor], *shape: int) -> tuple[Tensor, Tensor]:
        """View a group's values and gradients, each as one tensor of this shape."""
        span = 0, self._starts[group[0]], sum(parameter.numel() for parameter in group)
        return self.values.narrow(*span).view(shape), self.grads.narrow(*span).view(shape)

    def clip_grads(self, max_norm: float | Tensor) -> None:
        """As `torch.nn.utils.clip_grad_norm_` does."""
        self.grads.mul_((max_norm / torch.dot(self.grads, self.grads).sqrt_().add_(1e-6)).clamp_(max=1))


class FlatAdam:
    """Takes over a `torch.optim.Adam`'s settings and state, and steps all its parameters in one fused call."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: FlatParameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        values = parameters.values
        self._moments = {name: torch.zeros_like(values) for name in ("exp_avg", "exp_avg_sq")}
        # Tensors, because a CUDA graph would freeze a number at its value during capture.
        self._rate = values.new_zeros(())
        self._steps, self._one = values.new_zeros(()), values.new_ones(())
        self.adopt()
        piece = 4 * -(-len(values) // (4 * _CUDA_PIECES)) if values.is_cuda else len(values)
        pieces = [buffer.split(piece) for buffer in (values, parameters.grads, *self._moments.values())]
        self._tensors: Any = (*pieces, (), (self._steps,) * len(pieces[0]))
        self._settings = {
            "beta1": self._group["betas"][0],
            "beta2": self._group["betas"][1],
            **{name: self._group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")},
        }

    def adopt(self) -> None:
        """Take on the stock optimiser's state, as after it has been loaded."""
        (self._group,) = self._optimizer.param_groups
        self._rate.fill_(self._group["lr"])
        for parameter, state in self._optimizer.state.items():
            self._steps.copy_(state["step"])
            for name, moment in self._moments.items():
                self._parameters.part(moment, parameter).copy_(state[name])

    def set_rate(self, rate: float) -> None:
        if rate != self._group["lr"]:
            self._group["lr"] = rate
            self._rate.fill_(rate)

    def step(self) -> None:
        self._steps.add_(self._one)
        torch._fused_adam_(*self._tensors, lr=self._rate, **self._settings)  # pyright: ignore[reportPrivateImportUsage]

    def publish(self) -> None:
        """Hand the state back to the stock optimiser, which is the one that SB3 saves."""
        for parameter in self._group["params"]:
            moments = {name: self._parameters.part(moment, parameter) for name, moment in self._moments.items()}
            self._optimizer.state[parameter] = {"step": self._steps.to("cpu", copy=True), **moments}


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


def _exact(left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for each member."""
    return torch.bmm(left, right, out=out) if bias is None else torch.baddbmm(bias, left, right, out=out)


def _product(left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same, in bfloat16 where that pays."""
    if left.shape[1] * left.shape[2] * right.shape[2] < _BFLOAT16_FROM or not out.is_cpu:
        return _exact(left, right, out, bias)
    out.copy_(torch.bmm(left.bfloat16(), right.bfloat16()))
    return out if bias is None else out.add_(bias)


class _Linear:
    def __init__(self, stage: Stage, flat: FlatParameters, members: int, entry: bool = False) -> None:
        width = stage[0].in_features
        self.weight, self._weight_grad = flat.stacked([module.weight for module in stage], members, -1, width)
        self._bias, self._bias_grad = flat.stacked([module.bias for module in stage], members, 1, -1)
        self._transposed = self.weight.mT
        self._output = _scratch(self.weight, self.weight.shape[1])
        self._input_grad = _scratch(self.weight, width)
        product = _product if min(self.weight.shape[1:]) > _NARROW else _exact
        # A layer that reads the input never rounds it, however wide that is.
        self._multiply = _exact if entry else product
        # With one output the product is an outer one, which broadcasting does in a third of the time.
        self._product = torch.mul if self.weight.shape[1] == 1 else product

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        return self._multiply(x, self._transposed, self._output(x.shape[1]), self._bias)

    def weight_grads(self, grad: Tensor) -> None:
        self._multiply(grad.mT, _first(self._x, grad.shape[1]), self._weight_grad)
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
        self._entry = _Linear(layers[0], flat, self.members, entry=True)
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
        return torch.bmm(self._descend(grad, weights=False), self._entry.weight[:, :, start:].contiguous()).sum(0)

    def _descend(self, grad: Tensor, weights: bool) -> Tensor:
        for layer in reversed(self._rest):
            grad = layer.backward(grad, weights)
        return grad


def network(*members: Any) -> Mlp:
    """Take over stock networks of one shape, in a buffer of their own."""
    layers = stages(*members)
    return Mlp(layers, FlatParameters(parameter_groups(layers)), len(members))
