"""What the hand-written off-policy updates share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from ...ae.device import Graphed
from .adam import FlatAdam
from .replay import Replay


class ReplayLearner(ABC):
    """Trains a stock model's networks in place, with the same losses and gradients as its own `train`."""

    optimisers: list[FlatAdam]

    def __init__(self, model: BaseAlgorithm, replay: Replay, *figures: str) -> None:
        self._replay, self._figures = replay, figures
        # Each figure's sum, and then the number of updates that gave it.
        self._totals = torch.zeros(2, len(figures), device=model.device)
        self._seen = torch.zeros(model.n_envs, *(model.observation_space.shape or ()), device=model.device)
        # A Python number as an operand is wrapped in a new tensor on every call, which triples a small op's time.
        self._one = torch.ones((), device=model.device)
        self.update = Graphed(torch.inference_mode()(self._update), model.device)
        self._explore = Graphed(torch.inference_mode()(self._act), model.device)

    @abstractmethod
    def _update(self, *arguments: Any) -> None: ...

    @abstractmethod
    def _act(self) -> Tensor:
        """The policy's actions for `_seen`."""

    def explore(self, observations: NDArray[Any]) -> NDArray[Any]:
        """One action for each env: numbers in -1..1, or a class."""
        self._seen.copy_(torch.from_numpy(np.array(observations, np.float32)))
        return self._explore().cpu().numpy()

    def _note(self, *figures: Tensor) -> None:
        """Add an update's first figures to the totals."""
        noted = torch.stack((*figures, *[self._one] * len(figures))).view(2, -1)
        (self._totals if len(figures) == len(self._figures) else self._totals[:, : len(figures)]).add_(noted)

    def take_means(self) -> dict[str, float]:
        """The mean of each logged figure since the last call."""
        sums, counts = self._totals.tolist()
        self._totals.zero_()
        return {name: total / count for name, total, count in zip(self._figures, sums, counts, strict=True) if count}
