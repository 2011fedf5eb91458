"""A frozen encoder in ONNX Runtime, which on a CPU takes a third of torch's time for the few frames of one step."""

import io
import warnings
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .device import torch_threads
from .encoder import Encoder
from .outside.module import ModuleNetwork
from .outside.onnx_graph import INPUT, OUTPUT, OnnxGraph
from .preprocess import as_tensor

_BUILT: WeakKeyDictionary[Encoder, Callable[[Tensor], Tensor]] = WeakKeyDictionary()


class _FromPixels(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encoder.embed(self.encoder.prepare.scale(pixels.permute(0, 3, 1, 2).float()))


def onnx_encoder(encoder: Encoder) -> Callable[[Tensor], Tensor]:
    """Latents from what `encoder.prepare.shrink` gives. The first call for an encoder takes up to a second."""
    if encoder not in _BUILT:
        # A user's own module may not be traceable, and a stored one is a graph already.
        if encoder.mean.device.type != "cpu" or isinstance(encoder.model, ModuleNetwork):
            return lambda shrunk: encoder.embed(encoder.prepare.scale(shrunk.contiguous()))
        frames = np.zeros((2, *encoder.spec.hwc), encoder.spec.dtype)
        with torch.inference_mode(False):
            pixels = encoder.prepare.shrink(as_tensor(frames)).permute(0, 2, 3, 1)
            graph = onnx_graph(_FromPixels(encoder), pixels, encoder.name)
        _BUILT[encoder] = lambda shrunk: graph.forward(shrunk.permute(0, 2, 3, 1))
    return _BUILT[encoder]


def onnx_graph(module: nn.Module, example: Tensor, name: str) -> OnnxGraph:
    """One of our own modules, from one batch to another, on one thread."""
    file = io.BytesIO()
    # This exporter warns that it is the older one, but the newer one takes seconds.
    with warnings.catch_warnings(action="ignore"), torch_threads(1), torch.inference_mode(False):
        torch.onnx.export(
            module,
            (example,),
            file,  # pyright: ignore[reportArgumentType]
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: "frames"}},
            dynamo=False,
        )
        return OnnxGraph(file.getvalue(), name)
