"""The autoencoder's optimiser."""

from collections.abc import Iterable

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
