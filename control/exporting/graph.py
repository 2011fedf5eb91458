"""Traces a step into an ONNX model that needs no other file, and says what it takes and gives."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import onnx
import torch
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
from .resize import PortableResize

_DOMAIN = "latentpilot"
_INNER = "latentpilot/"
VERSION = 1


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
    inputs = *blank_inputs(step.schema).values(), *step.state.values()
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
