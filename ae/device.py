"""Where torch computes: the device, its threads, and CUDA graphs."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from ..data.errors import LatentpilotError


def pick_device(name: str | torch.device) -> torch.device:
    """Check a device's name. "auto" is CUDA where there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise LatentpilotError(f"The device {name} cannot be used ({reason}). Try --device cpu.") from error


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


Result = TypeVar("Result")

# cuBLAS and our own scratch buffers allocate on first use, which must not happen during capture.
_EAGER_CALLS = 2


class Graphed(Generic[Result]):
    """Calls `function`. On a GPU, each distinct tuple of arguments gets its own graph.

    Whatever else varies between calls must live in tensors that the function reads in place.
    A result is valid only until the next call.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Result]] = {}

    def __call__(self, *arguments: Hashable) -> Result:
        if (stream := self._stream) is None:
            return self._function(*arguments)
        if arguments not in self._graphs:
            self._calls[arguments] += 1
            if self._calls[arguments] <= _EAGER_CALLS:
                torch.cuda.synchronize(stream.device)
                with torch.cuda.stream(stream):
                    result = self._function(*arguments)
                stream.synchronize()
                return result
            # A dead model's graph, if collected in mid-capture, would invalidate this one.
            gc.collect()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(stream.device), torch.cuda.graph(graph, stream=stream):
                self._graphs[arguments] = graph, self._function(*arguments)
        graph, result = self._graphs[arguments]
        graph.replay()
        return result
