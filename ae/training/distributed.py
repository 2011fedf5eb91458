"""Several processes that train one autoencoder, as `torchrun` starts them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from ...data.errors import LatentpilotError
from ..device import pick_device
from ..settings import LEAST_BATCH
from .loader import Indices


@dataclass(frozen=True)
class DistributedContext:
    """They split each batch, so a step is the same for any number of them. The first watches the clock and writes."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def check_batch(self, batch_size: int) -> None:
        if batch_size % self.size or batch_size < LEAST_BATCH * self.size:
            raise LatentpilotError(
                f"{self.size} processes cannot share a batch of {batch_size} equally, with {LEAST_BATCH} frames or "
                f"more each. Try --set ae.batch_size={self.size * max(LEAST_BATCH, batch_size // self.size)}"
            )

    def share(self, batch: Indices) -> Indices:
        return batch[self.rank :: self.size]

    def average_grads(self, parameters: Iterable[Tensor]) -> None:
        if self.size > 1:
            grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
            total = torch.cat([grad.reshape(-1) for grad in grads])
            distributed.all_reduce(total)
            for grad, part in zip(grads, (total / self.size).split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(part.view(grad.shape))

    def agree(self, value: float) -> float:
        """The leader's value."""
        if self.size == 1:
            return value
        shared = torch.tensor(float(value), dtype=torch.float64)
        distributed.broadcast(shared, 0)
        return float(shared)


ALONE = DistributedContext()


@contextmanager
def torchrun_context(device: str) -> Iterator[DistributedContext]:
    """Join the others if `torchrun` started this process. Each takes its own GPU, and only the leader reports."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ALONE
        return
    with ExitStack() as stack:
        on_gpus = device in ("auto", "cuda") and torch.cuda.is_available()
        if on_gpus:
            torch.cuda.set_device(pick_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        if not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
            stack.callback(distributed.destroy_process_group)
        context = DistributedContext(distributed.get_rank(), distributed.get_world_size())
        if not context.leads:
            stack.enter_context(redirect_stderr(stack.enter_context(open(os.devnull, "w"))))
        yield context
