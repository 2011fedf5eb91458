"""Checkpoints: nested state as one safetensors file, which one rename commits and nothing unpickles."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.errors import LatentpilotError
from ..data.system.stored import VERSIONS
from .store import TensorHeader, read_tensors, write_tensors


class _Header(TensorHeader, frozen=True):
    # Plain JSON, but for {"tensor": NAME}, {"array": NAME}, {"tuple": [...]} and {"items": [[KEY, VALUE], ...]}.
    state: Any
    kind: str = "checkpoint"
    version: int = VERSIONS["checkpoint"]


def save_snapshot(path: Path, state: Mapping[str, Any]) -> None:
    """Write dicts, lists and tuples of tensors, arrays, text and finite numbers."""
    tensors: dict[str, Tensor] = {}
    storages: set[int] = set()

    def pack(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            name = str(len(tensors))
            tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
            # safetensors refuses tensors that share memory. A replay's tables do not, and are too large to copy.
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if storage in storages or tensor.storage_offset() else tensor
            storages.add(storage)
            return {"tensor" if isinstance(value, Tensor) else "array": name}
        if isinstance(value, Mapping):
            return {"items": [[key, pack(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [pack(item) for item in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        return value.item() if isinstance(value, np.generic) else value

    header = _Header(pack(state))
    write_tensors(path, tensors, header)


def load_snapshot(path: Path) -> dict[str, Any]:
    tensors, header = read_tensors(path, "checkpoint", _Header)

    def unpack(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                return tensors[name].numpy()
            case {"items": items}:
                return {key: unpack(item) for key, item in items}
            case {"tuple": items}:
                return tuple(map(unpack, items))
            case list():
                return list(map(unpack, value))
        return value

    try:
        return dict(unpack(header.state))
    except (KeyError, TypeError, ValueError) as error:
        raise LatentpilotError(f"{path} is damaged: its contents do not match its header.") from error


def random_state() -> dict[str, Any]:
    """The state of every global generator."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy = np.random.get_state(legacy=False)
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextmanager
def keep_random_state() -> Iterator[None]:
    """Leave the caller's generators as they were."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


def seed_torch(seed: int, device: torch.device) -> None:
    """Work on the CPU leaves a GPU's seed alone, as that cannot be put back without starting the GPU."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)
