"""`latentpilot info`. It reads headers alone, and as loose JSON, so it needs no torch and knows no encoder's kind."""

import json
import math
from pathlib import Path
from typing import Any

from ...data.errors import LatentpilotError
from ...data.system.files import PathLike
from ...data.system.folders import current
from ...data.system.stored import VERSIONS, parse_header

Description = dict[str, Any]

_AGENT = "agent.json"
_ENCODER = "encoder.safetensors"
# The limit of the safetensors format itself.
_MAX_HEADER_BYTES = 100_000_000


def info(path: PathLike) -> Description:
    """Describe a dataset, an encoder, an agent or a run's folder. docs/importing.md lists the keys."""
    path = Path(path)
    if not path.exists():
        raise LatentpilotError(f"{path} does not exist. Check the path.")
    try:
        return _describe(path)
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise LatentpilotError(f"{path} is damaged: its header lacks or garbles {error}. Copy it again.") from error


def _describe(path: Path) -> Description:
    if path.is_file():
        return _encoder(path)
    path = current(path)
    if (path / _AGENT).is_file():
        return _agent(path)
    if _has_shards(path):
        return _dataset(path)
    dataset, agent = current(path / "dataset"), current(path / "agent")
    stages = {
        "dataset": _dataset(dataset) if _has_shards(dataset) else None,
        "encoder": _encoder(path / _ENCODER) if (path / _ENCODER).is_file() else None,
        "agent": _agent(agent) if (agent / _AGENT).is_file() else None,
    }
    if not any(stages.values()):
        raise LatentpilotError(
            f"{path} is not a dataset, an agent or a run's folder. If it is a recording, use latentpilot import."
        )
    return {"kind": "run", "path": str(path), **stages}


def _has_shards(folder: Path) -> bool:
    return any(folder.glob("shard-*.h5"))


def _dataset(folder: Path) -> Description:
    # Only a dataset pays for importing h5py and numpy.
    from msgspec import to_builtins

    from ...data.dataset.reader import Dataset

    dataset = Dataset(folder)
    return {
        "kind": "dataset",
        "path": str(folder),
        "bytes": sum(shard.stat().st_size for shard in folder.glob("shard-*.h5")),
        "frames": len(dataset),
        "episodes": dataset.episodes,
        "cameras": {key: _camera(to_builtins(spec)) for key, spec in dataset.cameras.items()},
        "columns": dataset.columns,
        "env": dataset.recipe.id if dataset.recipe else None,
    }


def _camera(spec: Description) -> Description:
    axes = dict(zip(spec["layout"], spec["shape"], strict=True))
    return {"height": axes["H"], "width": axes["W"], "channels": axes.get("C", 1) * axes.get("T", 1), **spec}


def _encoder(path: Path) -> Description:
    header, tensors = _safetensors(path, "encoder")
    encoders, envs = {}, []
    for key, entry in header["encoders"].items():
        architecture, statistics = entry.get("architecture") or {}, entry.get("statistics") or {}
        envs.append((entry.get("recipe") or {}).get("id"))
        encoders[key] = {
            "latent_dim": architecture.get("latent_dim") or len(statistics.get("mean", ())) or None,
            "camera": _camera(entry["spec"]),
            "architecture": architecture,
            "val_psnr": statistics.get("val_psnr"),
            "mean_image_psnr": statistics.get("mean_image_psnr"),
        }
    return {
        "kind": "encoder",
        "path": str(path),
        "bytes": path.stat().st_size,
        "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors.values()),
        "encoders": encoders,
        "env": next(filter(None, envs), None),
    }


def _agent(folder: Path) -> Description:
    header = _header((folder / _AGENT).read_bytes(), "agent", folder / _AGENT)
    interface, policy = header["interface"], folder / "policy.safetensors"
    schema = interface.get("schema") or {}
    return {
        "kind": "agent",
        "path": str(folder),
        "env": (interface.get("recipe") or {}).get("id") or None,
        # An agent has no policy until its first evaluation or checkpoint.
        "has_policy": policy.is_file(),
        "env_steps": _safetensors(policy, "policy")[0].get("env_steps") if policy.is_file() else None,
        "seed": header.get("seed"),
        "cameras": {key: _camera(spec) for key, spec in schema.get("cameras", {}).items()},
        "sensors": list(schema.get("sensors", {})),
        "actions": interface.get("actions"),
        "history": interface.get("history"),
        "encoder": _encoder(folder / _ENCODER) if (folder / _ENCODER).is_file() else None,
        "settings": header.get("settings"),
    }


def _safetensors(path: Path, kind: str) -> tuple[Description, Description]:
    """Our header and the table of tensors. The file begins with the length of a JSON object that holds both."""
    size = path.stat().st_size
    wrong = LatentpilotError(
        f"{path} is damaged, or is not a latentpilot {kind}. A dataset or an agent is named by its folder."
    )
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise wrong
        try:
            tensors = json.loads(file.read(length))
            text = tensors.pop("__metadata__")["latentpilot"]
            end = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
        except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
            raise wrong from error
    if 8 + length + end != size:
        raise LatentpilotError(f"{path} is damaged: it has {size:,} bytes, not {8 + length + end:,}. Copy it again.")
    return _header(text, kind, path), tensors


def _header(text: str | bytes, kind: str, path: Path) -> Description:
    return parse_header(text, Description, kind, VERSIONS[kind], path)
