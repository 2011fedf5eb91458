"""A torch module as an ONNX graph, so that it can be stored and run without its code."""

import contextlib
import io
import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.errors import LatentpilotError, import_extra
from ...data.system.resources import usable_cores

INPUT, OUTPUT = "images", "features"
_PURPOSE = "An encoder that is stored as ONNX"
_TOLERANCE = 1e-3


class OnnxGraph(nn.Module):
    """Runs `graph`, a serialised model from INPUT to OUTPUT, on the CPU."""

    def __init__(self, graph: bytes, name: str) -> None:
        super().__init__()
        self._session = open_session(graph, name)
        self.graph = graph

    def forward(self, images: Tensor) -> Tensor:
        inputs = {INPUT: np.ascontiguousarray(images.cpu().numpy())}
        return torch.from_numpy(self._session.run([OUTPUT], inputs)[0]).to(images.device)

    def __deepcopy__(self, _: object) -> "OnnxGraph":
        # A session cannot be copied, and nothing in it changes.
        return self


def open_session(graph: bytes, name: str) -> Any:
    # Training an autoencoder never needs these.
    import onnx
    import onnxruntime as runtime

    options = runtime.SessionOptions()
    options.intra_op_num_threads = min(torch.get_num_threads(), usable_cores())
    options.log_severity_level = 4
    # Spinning threads would take the cores from the envs and the learner.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        _check_closed(onnx.load_model_from_string(graph))
        return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise LatentpilotError(f"{name} holds an ONNX graph that cannot be used ({_gist(error)}).") from error


def _check_closed(message: Any) -> None:
    """Refuse what would reach outside the graph: weights in other files, and operators that are not standard."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            raise ValueError("it refers to another file")
        if field.name == "domain" and message.DESCRIPTOR.name == "NodeProto" and value not in ("", "ai.onnx"):
            raise ValueError(f"it uses operators from {value}")
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                _check_closed(part)


def trace(module: nn.Module, inputs: tuple[Tensor, ...], failure: str, advice: str = "", **options: Any) -> Any:
    """The module as an ONNX model. `failure` and `advice` go around the reason, if there is none."""
    import_extra("onnxscript", "onnx", _PURPOSE)
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program: Any = torch.onnx.export(module, inputs, verbose=False, **options)
            model = program.model_proto
    except Exception as error:  # The exporter runs the user's own code.
        raise LatentpilotError(
            f"{failure}, as torch.onnx.export fails on it ({_gist(error.__cause__ or error)}). {advice}".strip()
        ) from error
    finally:
        logging.disable(before)
    for node in model.graph.node:
        # Stack traces, which would put the paths and lines of the user's code into a file that gets shared.
        node.ClearField("metadata_props")
    return model


def export_graph(module: nn.Module, shape: tuple[int, ...], name: str) -> OnnxGraph:
    """Export a module on the CPU that takes (n, *shape), and check that the graph computes the same."""
    images = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    model = trace(
        module,
        (images[:2],),
        f"{name} cannot be saved",
        "It must take any batch size, and not branch on its input's values.",
        input_names=[INPUT],
        output_names=[OUTPUT],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
    )
    graph = OnnxGraph(model.SerializeToString(), name)
    with torch.no_grad():
        expected = module(images[2:])
    if not torch.allclose(graph(images[2:]), expected, rtol=0, atol=_TOLERANCE * float(expected.abs().max())):
        raise LatentpilotError(f"{name} cannot be saved: as ONNX it gives other features. Is it random, or stateful?")
    return graph


def _gist(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
