"""What the hand-written off-policy updates share."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ....ae.device import Graphed
from ...replay.replay import Batch
from ..off_policy import OffPolicyLearner


class FastOffPolicy(OffPolicyLearner):
    """Trains a stock model's networks in place, with the same losses and gradients as its own `train`."""

    # What `_note` is given, under SB3's log names.
    FIGURES: tuple[str, ...]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, device = self.model, self.model.device
        # Each figure's sum, and then the number of updates that gave it.
        self._totals = torch.zeros(2, len(self.FIGURES), device=device)
        self._seen = torch.zeros(model.n_envs, *model.observation_space.shape, device=device)
        # A Python number as an operand is wrapped in a new tensor on every call, which triples a small op's time.
        self._one = torch.ones((), device=device)
        self._batch: Batch | None = None
        self._graphed_update = Graphed(lambda *variant: self._update(self._batch, *variant), device)  # pyright: ignore[reportArgumentType]
        self._graphed_act = Graphed(self._act, device)

    @abstractmethod
    def _update(self, batch: Batch, *variant: Any) -> None: ...

    def _variant(self) -> tuple[Hashable, ...]:
        """What sets the next update apart from others. Each gets a CUDA graph of its own."""
        return ()

    @abstractmethod
    def _act(self) -> Tensor:
        """The policy's actions for `_seen`."""

    @torch.inference_mode()
    def _explore(self, inputs: NDArray[Any]) -> NDArray[Any]:
        self._seen.copy_(torch.from_numpy(inputs))
        return self._graphed_act().cpu().numpy()

    @torch.inference_mode()
    def _learn(self, batches: Batch) -> None:
        for batch in batches.each():
            if self._batch is None or not self._one.is_cuda:
                self._batch = batch
            else:
                # A CUDA graph reads the same memory every time.
                torch._foreach_copy_(self._batch, batch)  # pyright: ignore[reportPrivateImportUsage]
            self.model._n_updates += 1
            self._graphed_update(*self._variant())

    def _note(self, *figures: Tensor) -> None:
        """Add an update's first figures to the totals."""
        noted = torch.stack((*figures, *[self._one] * len(figures))).view(2, -1)
        (self._totals if len(figures) == len(self.FIGURES) else self._totals[:, : len(figures)]).add_(noted)

    def figures(self) -> dict[str, float]:
        for name, total, count in zip(self.FIGURES, *self._totals.tolist(), strict=True):
            if count:
                self.model.logger.record(f"train/{name}", total / count)
        self._totals.zero_()
        return super().figures()
