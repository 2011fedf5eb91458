"""Many parameters in one buffer, so that one call steps, clips or averages them all."""

from collections.abc import Iterable, Sequence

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
