"""Many parameters in one buffer, so that one call steps, clips or averages them all, and Adam for that buffer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_CACHE_LINE = 16  # in float32 elements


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


# CUDA's kernel gives each 65,536 elements of a tensor to one block, so an undivided buffer leaves the GPU idle.
_CUDA_PIECES = 32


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
