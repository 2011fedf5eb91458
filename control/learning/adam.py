"""Adam over a flat buffer, standing in for a stock optimiser."""

from typing import Any

import torch

from .flat import FlatParameters

# CUDA's kernel gives each 65,536 elements of a tensor to one block, so an undivided buffer leaves the GPU idle.
_CUDA_PIECES = 32


class FlatAdam:
    """Takes over a `torch.optim.Adam`'s settings and state, and steps all its parameters in one fused call."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: FlatParameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        (self._group,) = optimizer.param_groups
        values = parameters.values
        self._moments = {name: torch.zeros_like(values) for name in ("exp_avg", "exp_avg_sq")}
        # Tensors, because a CUDA graph would freeze a number at its value during capture.
        self._rate = values.new_tensor(self._group["lr"])
        self._steps, self._one = values.new_zeros(()), values.new_ones(())
        for parameter, state in optimizer.state.items():
            self._steps.copy_(state["step"])
            for name, moment in self._moments.items():
                parameters.part(moment, parameter).copy_(state[name])

        piece = 4 * -(-len(values) // (4 * _CUDA_PIECES)) if values.is_cuda else len(values)
        pieces = [buffer.split(piece) for buffer in (values, parameters.grads, *self._moments.values())]
        self._tensors: Any = (*pieces, (), (self._steps,) * len(pieces[0]))
        self._settings = {
            "beta1": self._group["betas"][0],
            "beta2": self._group["betas"][1],
            **{name: self._group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")},
        }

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
