"""The encoder file: named encoders in one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..data.errors import LatentpilotError
from ..data.files import PathLike, atomic
from ..data.spec import FrameSpec
from ..data.stored import Record, dump_header, parse_header
from .device import pick_device
from .encoder import Encoder, EncoderInfo
from .models import Autoencoder

KIND = "encoder"
VERSION = 1
_HEADER = "latentpilot"

EncoderLike = Encoder | PathLike
Encoders = EncoderLike | Mapping[str, EncoderLike]


class _Header(Record, frozen=True):
    encoders: dict[str, EncoderInfo]
    kind: str = KIND
    version: int = VERSION


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Record) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(plain, {_HEADER: dump_header(header)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], str]:
    """The tensors and the header of a file that `write_tensors` wrote."""
    if not path.is_file():
        raise LatentpilotError(f"{path} {'is a folder, not a file' if path.exists() else 'does not exist'}.")
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_HEADER)
            if header is None:
                raise LatentpilotError(f"{path} is a safetensors file, but not a latentpilot {kind}.")
            return {name: file.get_tensor(name).clone() for name in file.keys()}, header  # noqa: SIM118
    except SafetensorError as error:
        raise LatentpilotError(f"{path} is damaged, or is not a latentpilot {kind} ({error}).") from error


def save_encoders(path: Path, encoders: Mapping[str, Encoder]) -> None:
    tensors = {
        f"{key}/{name}": tensor
        for key, encoder in encoders.items()
        for name, tensor in encoder.model.state_dict().items()
    }
    write_tensors(
        path, {name: t.clone() for name, t in tensors.items()}, _Header({key: e.info for key, e in encoders.items()})
    )


def load_encoders(path: PathLike, device: str | torch.device = "cpu") -> dict[str, Encoder]:
    """Every encoder in a file, by camera."""
    path = Path(path)
    tensors, text = read_tensors(path, KIND)
    encoders = {}
    for key, info in parse_header(text, _Header, KIND, VERSION, path).encoders.items():
        # Building a network draws its first weights, which must not disturb the caller's random numbers.
        with torch.random.fork_rng([]):
            model = Autoencoder(info.architecture, info.spec.hwc[2], info.spec.seen)
        try:
            model.load_state_dict({name: tensors[f"{key}/{name}"] for name in model.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise LatentpilotError(f"{path} is damaged: its weights do not match its header.") from error
        encoders[key] = Encoder(info, model.to(pick_device(device)), str(path))
    return encoders


def load_encoder(path: PathLike, key: str | None = None, device: str | torch.device = "cpu") -> Encoder:
    """Load a frozen encoder. `key` picks one from a file that holds several."""
    encoders = load_encoders(path, device)
    if key is None and len(encoders) == 1:
        return next(iter(encoders.values()))
    if key is None or key not in encoders:
        raise LatentpilotError(f"{path} holds encoders for {', '.join(encoders)}. Name one of them as the key.")
    return encoders[key]


def encoders_for(cameras: Mapping[str, FrameSpec], given: Encoders, source: str) -> dict[str, Encoder]:
    """Give each camera of `source` its encoder. A lone encoder serves every camera."""

    def pick(choice: EncoderLike, key: str) -> Encoder:
        found = {key: choice} if isinstance(choice, Encoder) else load_encoders(choice)
        if len(found) > 1 and key not in found:
            raise LatentpilotError(f'{choice} holds encoders for {", ".join(found)}, but none for "{key}" in {source}.')
        return found.get(key) or next(iter(found.values()))

    encoders = {}
    for key, spec in cameras.items():
        if isinstance(given, Mapping) and key not in given:
            raise LatentpilotError(f'No encoder was given for "{key}" in {source}, only for {", ".join(given)}.')
        encoders[key] = pick(given[key] if isinstance(given, Mapping) else given, key)
        encoders[key].check_camera(spec, key, source)
    return encoders
