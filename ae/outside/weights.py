"""Reads torch's own files, and fills networks from weights, without running code or trusting a size."""

import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...data.errors import LatentpilotError

Network = TypeVar("Network", bound=nn.Module)


def read_weights(source: Path | io.BytesIO, path: Path, kind: str) -> dict[Any, Any]:
    """A dict that `torch.save` wrote, of tensors and plain values only."""
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(source, "cpu", weights_only=True)
    except Exception as error:  # Bytes that are no pickle can make the reader raise anything.
        if "Unsupported global" in str(error) or "unsupported GLOBAL" in str(error):
            raise LatentpilotError(
                f"{path} holds Python objects besides weights. Loading them could run code, so it is refused."
            ) from error
        raise LatentpilotError(f"{path} is damaged, or is not {kind}.") from error
    if not isinstance(saved, dict):
        raise LatentpilotError(f"{path} is not {kind}: it holds a {type(saved).__name__}.")
    return saved


def filled(build: Callable[[], Network], weights: Mapping[str, Tensor], prefix: str, path: Path) -> Network:
    """Build a network around the weights under `prefix`. Nothing is allocated, and no random number is drawn."""
    try:
        with torch.device("meta"):
            network = build()
        network.load_state_dict({name: weights[prefix + name].float() for name in network.state_dict()}, assign=True)
    except (KeyError, RuntimeError, AttributeError, TypeError) as error:
        raise LatentpilotError(f"{path} is damaged: its weights do not fit the network that it describes.") from error
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise LatentpilotError(f"{path} holds NaN or infinite weights, so its training diverged. Use an earlier one.")
    return network
