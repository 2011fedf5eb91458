"""The encoder file: named encoders in one safetensors file."""

import os
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from isal import isal_zlib
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..data.dataset.shard import check_frame_size
from ..data.errors import LatentpilotError
from ..data.spec import FrameSpec
from ..data.system.files import PathLike, atomic
from ..data.system.stored import VERSIONS, Record, dump_header, parse_header
from .device import pick_device
from .drift import Drift
from .encoder import Encoder, EncoderInfo, OutsideNetwork
from .models import Autoencoder
from .outside.donkey import DonkeyArchitecture, DonkeyAutoencoder
from .outside.load import load_outside
from .outside.module import ModuleArchitecture, ModuleNetwork
from .outside.onnx_graph import OnnxGraph
from .outside.sb3 import NatureCnn, Sb3Architecture
from .outside.weights import filled

_HEADER = "latentpilot"
# The tensor that holds the bytes of an ONNX graph.
_GRAPH = "onnx"
_LARGEST = "background", "summarise.0.weight", "expand.0.weight"

EncoderLike = Encoder | PathLike
Encoders = EncoderLike | Mapping[str, EncoderLike]


class TensorHeader(Record, frozen=True, kw_only=True):
    # The CRC-32 of all tensors. Format 1 has none.
    checksum: int | None = None


class _Header(TensorHeader, frozen=True):
    encoders: dict[str, EncoderInfo]
    # What train-ae was asked for, which --resume is held to.
    training: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    kind: str = "encoder"
    version: int = VERSIONS["encoder"]


Header = TypeVar("Header", bound=TensorHeader)


def _checksum(tensors: Mapping[str, Tensor], start: int = 0) -> int:
    for _, tensor in sorted(tensors.items()):
        start = isal_zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, start)
    return start


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: TensorHeader) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = dump_header(replace(header, checksum=_checksum(plain)))
    with atomic(path) as temporary:
        # `save_file` needs no copy of a large replay, but would leave the file readable by its owner alone.
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(plain, temporary, {_HEADER: text})
        except SafetensorError as error:
            raise LatentpilotError(f"{path} cannot be written: {error}. Check the disk's free space.") from error
        temporary.chmod(mode)


def read_tensors(path: Path, kind: str, header: type[Header]) -> tuple[dict[str, Tensor], Header]:
    """The tensors and the header of a file that `write_tensors` wrote."""
    if not path.is_file():
        raise LatentpilotError(f"{path} {'is a folder, not a file' if path.exists() else 'does not exist'}.")
    try:
        with safe_open(path, "pt") as file:
            if (text := (file.metadata() or {}).get(_HEADER)) is None:
                raise LatentpilotError(f"{path} is a safetensors file, but not a latentpilot {kind}.")
            parsed = parse_header(text, header, kind, VERSIONS[kind], path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise LatentpilotError(f"{path} is damaged, or is not a latentpilot {kind} ({error}).") from error
    if parsed.checksum not in (None, _checksum(tensors)):
        raise LatentpilotError(f"{path} is damaged: its contents do not match its checksum. Copy it again.")
    return tensors, parsed


def encoder_digest(path: Path) -> int:
    """Stands for the latents that a file's encoders give. Adding a drift score does not change it."""
    tensors, header = read_tensors(path, "encoder", _Header)
    rest = [(info.statistics.mean, info.statistics.std, info.spec.crop) for _, info in sorted(header.encoders.items())]
    weights = {name: tensor for name, tensor in tensors.items() if not name.rpartition("/")[2].startswith("drift")}
    return _checksum(weights, isal_zlib.crc32(repr(rest).encode()))


def stored_training(path: Path) -> dict[str, Any]:
    return read_tensors(path, "encoder", _Header)[1].training


def save_encoders(path: PathLike, encoders: Mapping[str, Encoder], training: Mapping[str, Any] = {}) -> None:
    """Write encoders of any kind, by camera, into a file that needs nothing else."""
    tensors = {
        f"{key}/{name}": tensor.clone()
        for key, encoder in encoders.items()
        for name, tensor in (_tensors(encoder) | (encoder.drift.tensors() if encoder.drift else {})).items()
    }
    write_tensors(
        Path(path), tensors, _Header({key: encoder.info for key, encoder in encoders.items()}, dict(training))
    )


def _tensors(encoder: Encoder) -> dict[str, Tensor]:
    if not isinstance(encoder.model, ModuleNetwork):
        return encoder.model.state_dict()
    graph = encoder.model.graph(encoder.spec, encoder.name).graph
    return {_GRAPH: torch.frombuffer(bytearray(graph), dtype=torch.uint8)}


def _network(info: EncoderInfo, tensors: Mapping[str, Tensor], key: str, path: Path) -> Autoencoder | OutsideNetwork:
    spec, architecture, statistics = info.spec, info.architecture, info.statistics
    check_frame_size(str(path), spec.hwc, spec.dtype)
    if {len(spec.kinds), len(spec.low), len(spec.high)} != {spec.hwc[2]}:
        raise ValueError("another number of channels")
    if {len(statistics.mean), len(statistics.std), len(statistics.motion)} != {architecture.latent_dim}:
        raise ValueError("another number of latents")
    if isinstance(architecture, Sb3Architecture):
        return filled(partial(NatureCnn, architecture, spec), tensors, f"{key}/", path)
    if isinstance(architecture, DonkeyArchitecture):
        return filled(partial(DonkeyAutoencoder, architecture), tensors, f"{key}/", path)
    if isinstance(architecture, ModuleArchitecture):
        return ModuleNetwork(architecture, OnnxGraph(tensors[f"{key}/{_GRAPH}"].numpy().tobytes(), str(path)))
    # These bound the network's size, so a header cannot ask for more memory than its file takes. Building on
    # torch's meta device would show the same, but imports for seconds.
    background, inner, expand = (tensors[f"{key}/{name}"] for name in _LARGEST)
    width = architecture.width * (1 if architecture.keypoints else 2)
    if (background.shape[1:], inner.shape[:2]) != (spec.seen, (width, width)) or (
        256 * expand.numel() < width * background[0].numel() * architecture.latent_dim
    ):
        raise ValueError("another size")
    # Building a network draws its first weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng([]):
        model = Autoencoder(architecture, spec.hwc[2], spec.seen)
    model.load_state_dict({name: tensors[f"{key}/{name}"] for name in model.state_dict()})
    return model


def _read_encoders(path: Path) -> Iterator[tuple[str, Encoder]]:
    tensors, header = read_tensors(path, "encoder", _Header)
    for key, info in header.encoders.items():
        try:
            network = _network(info, tensors, key, path)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise LatentpilotError(f"{path} is damaged: its weights do not match its header.") from error
        yield key, Encoder(info, network, str(path), Drift.stored(info.spec, tensors, key, path))


def load_encoders(path: PathLike, device: str | torch.device = "cpu") -> dict[str, Encoder]:
    """Every encoder, by camera, in one of our files, an SB3 .zip, an aae-train-donkeycar .pkl, or "hf:MODEL"."""
    encoders = load_outside(os.fspath(path)) or dict(_read_encoders(Path(path)))
    return {key: encoder.to(pick_device(device)) for key, encoder in encoders.items()}


def load_encoder(path: PathLike, key: str | None = None, device: str | torch.device = "cpu") -> Encoder:
    """Load a frozen encoder. `key` picks one from a file that holds several."""
    encoders = load_encoders(path, device)
    if key is None and len(encoders) == 1:
        return next(iter(encoders.values()))
    if key is None or key not in encoders:
        raise LatentpilotError(f"{path} holds encoders for {', '.join(encoders)}. Name one of them as the key.")
    return encoders[key]


def first_encoder(given: Encoders) -> Encoder:
    """The one that speaks for all, on how the env is to be played."""
    first = next(iter(given.values())) if isinstance(given, Mapping) else given
    return next(iter(_opened(first).values()))


def _opened(choice: EncoderLike) -> dict[str, Encoder]:
    if isinstance(choice, Encoder):
        return {"": choice}
    if isinstance(choice, str | os.PathLike):
        return load_encoders(choice)
    raise LatentpilotError(
        f"A {type(choice).__name__} is not an encoder. Give a path, or what load_encoder or module_encoder returns."
    )


def encoders_for(cameras: Mapping[str, FrameSpec], given: Encoders, source: str) -> dict[str, Encoder]:
    """Give each camera of `source` its encoder. A lone encoder serves every camera."""
    # Cameras that name the same source share its network.
    opened, encoders = cache(_opened), {}
    for key, spec in cameras.items():
        if isinstance(given, Mapping) and key not in given:
            raise LatentpilotError(f'No encoder was given for "{key}" in {source}, only for {", ".join(given)}.')
        choice = given[key] if isinstance(given, Mapping) else given
        found = opened(choice)
        if len(found) > 1 and key not in found:
            raise LatentpilotError(f'{choice} holds encoders for {", ".join(found)}, but none for "{key}" in {source}.')
        encoders[key] = (found.get(key) or next(iter(found.values()))).for_camera(spec)
        encoders[key].check_camera(spec, key, source)
    return encoders
