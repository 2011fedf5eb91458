"""What an exported file says about itself, for a robot that has nothing else."""

import json
from typing import Any

import msgspec

from ...data.schema import Schema
from ...data.spec import FrameSpec
from ..agent.agent import Interface
from ..agent.drift import LOST

VERSION = 1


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
