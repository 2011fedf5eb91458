"""The autoencoder's optimiser."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1 with Newton-Schulz steps. `matrix` is at least as wide as tall."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), matrix, beta=3.4445)
    return matrix


class Muon:
    """Orthogonalised momentum (Jordan et al., 2024) for weights, and Adam for biases.

    torch's own Muon takes no convolutions, and works in bfloat16, which most CPUs emulate slowly. `rate` is a
    tensor, so that it can change under a CUDA graph.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], rate: Tensor, decay: float) -> None:
        parameters = list(parameters)
        self._rate, self._decay = rate, decay
        self._weights = [(weight, torch.zeros_like(weight)) for weight in parameters if weight.ndim > 1]
        biases = [bias for bias in parameters if bias.ndim == 1]
        self._adam = torch.optim.Adam(biases, rate, betas=(0.9, 0.99), fused=True, capturable=rate.is_cuda)

    def state(self) -> dict[str, Any]:
        return {"momenta": [momentum for _, momentum in self._weights], "adam": self._adam.state_dict()["state"]}

    def restore(self, state: Mapping[str, Any]) -> None:
        for (_, momentum), saved in zip(self._weights, state["momenta"], strict=True):
            momentum.copy_(saved)
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]})
        # Loading copies the settings, and the rate must stay the caller's own tensor.
        self._adam.param_groups[0]["lr"] = self._rate

    @torch.no_grad()
    def step(self) -> None:
        self._adam.step()
        for weight, momentum in self._weights:
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 0.1)
            direction = weight.grad.lerp(momentum, 0.9).flatten(1)
            tall = direction.shape[0] > direction.shape[1]
            direction = _orthogonalise(direction.T).T if tall else _orthogonalise(direction)
            # This scale gives the update the size of Adam's, so that one rate serves both.
            direction = direction.reshape(weight.shape) * (0.2 * max(direction.shape) ** 0.5)
            weight.addcmul_(direction.add_(weight, alpha=self._decay), self._rate, value=-1)
