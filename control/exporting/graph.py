"""Traces a step into an ONNX model that needs no other file, and says what it takes and gives."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ae.outside.module import ModuleNetwork
from ...ae.outside.onnx_graph import INPUT, OUTPUT, OnnxGraph, trace
from ...ae.preprocess import Prepare
from ...data.schema import Schema
from ...data.spec import FrameSpec
from ...data.system.files import WRITER
from ..agent.agent import Interface
from ..agent.drift import LOST
from .chain import Step, blank_inputs

_DOMAIN = "latentpilot"
_INNER = "latentpilot/"
VERSION = 1
# Torch resizes uint8 with 16-bit weights, which have at most this many binary places.
_MOST_PLACES = 22


class _Placeholder(nn.Module):
    """Stands for a network that is ONNX already, until `_splice` puts that in its place."""

    def __init__(self, number: int, width: int) -> None:
        super().__init__()
        self._number, self._width = number, width

    def forward(self, images: Tensor) -> Tensor:
        shape = images.shape[0], self._width
        return torch.onnx.ops.symbolic(f"{_DOMAIN}::Graph{self._number}", [images], dtype=images.dtype, shape=shape)


def build(step: Step, name: str, metadata: Mapping[str, str]) -> bytes:
    """The serialised model. Its inputs are the schema's keys and then `step.state`; its outputs are `step.outputs`."""
    step, stored = copy.deepcopy(step).cpu(), []
    for module in list(step.modules()):
        if isinstance(module, Prepare):
            module.resize = PortableResize(module.spec)
        elif isinstance(module, ModuleNetwork) and isinstance(module.body, OnnxGraph):
            stored.append(onnx.load_model_from_string(module.body.graph))
            module.body = _Placeholder(len(stored) - 1, module.architecture.latent_dim)
    inputs = *blank_inputs(step.schema), *step.state.values()
    model = trace(step.eval(), inputs, f"{name} cannot be exported")
    _splice(model, stored)
    _name_ends(model.graph, step.schema.keys, list(step.state), step.outputs)
    model.producer_name, model.producer_version = WRITER, ""
    onnx.helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


def _splice(model: onnx.ModelProto, stored: Sequence[onnx.ModelProto]) -> None:
    opsets = {opset.domain: opset.version for opset in model.opset_import if opset.domain != _DOMAIN}
    nodes = []
    for position, node in enumerate(model.graph.node):
        if node.domain != _DOMAIN:
            nodes.append(node)
            continue
        prefix = f"stored{position}/"
        inner = onnx.version_converter.convert_version(stored[int(node.op_type.removeprefix("Graph"))], opsets[""])
        inner = onnx.compose.add_prefix_graph(inner.graph, prefix)
        model.graph.initializer.extend(inner.initializer)
        entry = onnx.helper.make_node("Identity", node.input, [prefix + INPUT])
        nodes += [entry, *inner.node, onnx.helper.make_node("Identity", [prefix + OUTPUT], node.output)]
    _replace(model.graph.node, nodes)
    _replace(model.opset_import, [onnx.helper.make_opsetid(*opset) for opset in opsets.items()])


def _name_ends(graph: onnx.GraphProto, keys: list[str], state: list[str], outputs: list[str]) -> None:
    """A key may be any word, such as "view", which the tracer also uses, or "action"."""

    def free(name: str) -> str:
        return free(f"{name}_") if name in keys else name

    onnx.compose.add_prefix_graph(graph, _INNER, inplace=True)
    before, after = [], []
    for value, name in zip(graph.input, [*keys, *map(free, state)], strict=True):
        before.append(onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(graph.output, map(free, outputs), strict=True):
        after.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    _replace(graph.node, [*before, *graph.node, *after])
    for part in (graph, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")


def _replace(field: Any, messages: Sequence[Any]) -> None:
    messages = copy.deepcopy(messages)
    del field[:]
    field.extend(messages)


def describe(schema: Schema, interface: Interface | None, has_drift: bool, hz: float | None) -> dict[str, str]:
    """ONNX metadata, each value as JSON. An encoder alone has no `interface`."""
    facts: dict[str, Any] = {
        "kind": "agent" if interface else "encoder",
        "version": VERSION,
        "cameras": {key: _camera(spec) for key, spec in schema.cameras.items()},
        "sensors": list(schema.sensors),
        "drift_threshold": LOST if has_drift else None,
    }
    if interface:
        actions = interface.actions
        facts |= {"control_hz": hz, "action_repeat": interface.recipe.repeat}
        facts |= {"action_low": actions.low, "action_high": actions.high}
        facts |= {"action_nesting": msgspec.to_builtins(actions.nesting)} if actions.nesting else {}
    return {name: json.dumps(value) for name, value in facts.items()}


def _camera(spec: FrameSpec) -> dict[str, Any]:
    height, width, channels = spec.hwc
    stacked = spec.shape[0] if "T" in spec.layout else 1
    colours = spec.kinds[: channels // stacked].count("colour")
    order = None if not colours else "RGB" if colours % 3 == 0 else "grey"
    size = {"height": height, "width": width, "layout": spec.layout, "dtype": spec.dtype}
    return size | {"channels": spec.kinds, "colour_order": order}


class _Axis(nn.Module):
    """Resizes the second axis, as a weighted sum of the few slices that each output reads."""

    def __init__(self, before: int, after: int, whole: bool) -> None:
        super().__init__()
        eye = torch.eye(before, dtype=torch.float64 if whole else torch.float32)
        matrix = F.interpolate(eye[None, None], (before, after), mode="bilinear", antialias=True)[0, 0].T
        if whole:
            places = max(p for p in range(_MOST_PLACES + 1) if math.floor(matrix.max() * 2**p + 0.5) < 2**15)
            matrix = (matrix * 2**places + 0.5).floor() / 2**places
        taps = (matrix == 0).int().argsort(dim=1, stable=True)[:, : int((matrix != 0).sum(1).max())]
        self._whole = whole
        self.taps, self.weights = nn.Buffer(taps.contiguous()), nn.Buffer(matrix.gather(1, taps)[:, None])

    def forward(self, values: Tensor) -> Tensor:
        slices = values.flatten(2).index_select(1, self.taps.flatten()).unflatten(1, self.taps.shape)
        # Doubles hold every such sum exactly, so it rounds as torch's integers do.
        sums = (self.weights @ slices.double() + 0.5).to(torch.uint8) if self._whole else self.weights @ slices
        return sums.reshape(len(values), -1, *values.shape[2:])


class PortableResize(nn.Module):
    """Does what `Prepare.resize` does to images (n, C, H, W): bit for bit in uint8, and to rounding in float.

    ONNX's own Resize rounds differently, which moves actions.
    """

    def __init__(self, spec: FrameSpec) -> None:
        super().__init__()
        whole = spec.dtype == "uint8" and not spec.depths
        self.down, self.across = (
            nn.Identity() if before == after else _Axis(before, after, whole)
            for before, after in zip(spec.cropped, spec.seen, strict=True)
        )

    def forward(self, images: Tensor) -> Tensor:
        # Frames lie in memory as (n, H, W, C), and onnxruntime is fast at moving one axis at a time.
        narrow = self.across(images.permute(0, 3, 1, 2))
        return self.down(narrow.permute(0, 3, 1, 2)).permute(0, 3, 1, 2)
