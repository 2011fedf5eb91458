"""The agent folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from ...ae.encoder import Encoder
from ...ae.store import TensorHeader, encoder_digest, load_encoders, read_tensors, save_encoders, write_tensors
from ...data.errors import LatentpilotError
from ...data.system.files import ENCODER_MARK, WRITER, PathLike, claim, copy_file, discard, write_text
from ...data.system.folders import Contents, current, marked
from ...data.system.stored import VERSIONS, Count, Natural, Record, dump_header, parse_header
from ..config.settings import Activation, Settings
from .agent import Agent, Interface
from .policy import Head, Policy

POLICY = "policy.safetensors"
HEADER = "agent.json"
ENCODER = "encoder.safetensors"
REFRESHED = "encoder-*.safetensors"
MODEL = "model.zip"
CURVE = "curve.png"
PROGRESS = "progress.csv"
CHECKPOINT = "checkpoint.safetensors"
EVENTS = "events.out.tfevents.*"
FRAMES = "frames-*.bin"
DEMOS = "demos.fingerprint"
_PARTS = "weight", "bias"
_LATER_ROUNDS = "encoder-[2-9].safetensors"
_MARKS = {
    HEADER: b'"kind": "agent"',
    **dict.fromkeys((POLICY, CHECKPOINT, ENCODER, _LATER_ROUNDS), ENCODER_MARK),
    **dict.fromkeys((PROGRESS, EVENTS), b"time/env_steps"),
    MODEL: b"_stable_baselines3_version",
    CURVE: b"Matplotlib",
    **dict.fromkeys((FRAMES, DEMOS), WRITER.encode()),
}
AGENT_FILES = Contents(
    (POLICY, CHECKPOINT), (HEADER, ENCODER, _LATER_ROUNDS, MODEL, CURVE, PROGRESS, FRAMES, DEMOS), marked(_MARKS)
)


class Header(Record, frozen=True):
    interface: Interface
    seed: int
    # A record for people. Acting never reads it, so settings can change without changing the format.
    settings: dict[str, Any]
    kind: str = "agent"
    version: int = VERSIONS["agent"]


class _PolicyHeader(TensorHeader, frozen=True):
    # Each layer's kind, in order. Format 1 only counts the linear ones.
    layers: tuple[str, ...] | Count
    activation: Activation
    head: Head
    env_steps: Natural
    # Which encoder it acts on. Each has a file that never changes, so no kill can part a policy from its own.
    round: Count = 1
    # The digest of that encoder, and of the one that a kill may have left in `ENCODER`.
    encoders: tuple[int, ...] = ()
    # Whether its training had reached a checkpoint.
    checkpointed: bool = False
    kind: str = "policy"
    version: int = VERSIONS["policy"]


def encoder_path(folder: Path, round: int) -> Path:
    """The first round's file is replaced by a copy of a later one's, once a policy of that round is the kept one."""
    return folder / (ENCODER if round == 1 else REFRESHED.replace("*", str(round)))


def start_folder(
    folder: Path, interface: Interface, encoders: Mapping[str, Encoder] | None, settings: Settings, seed: int
) -> None:
    """Write what stays the same throughout training. The folder is an agent once `save_policy` has run."""
    write_text(folder / HEADER, dump_header(Header(interface, seed, msgspec.to_builtins(settings))) + "\n")
    claim(folder / PROGRESS)
    if encoders is not None:
        discard(folder, POLICY)
        save_encoders(folder / ENCODER, encoders)


def read_header(folder: Path) -> Header:
    return parse_header((folder / HEADER).read_bytes(), Header, "agent", VERSIONS["agent"], folder / HEADER)


def resumable(folder: Path) -> Header | None:
    """The header of a training that can be carried on, or None if it must start afresh."""
    if (folder / CHECKPOINT).exists():
        return read_header(folder)
    # However a training ends, short of a kill, it draws its curve.
    killed = (folder / PROGRESS).exists() and not (folder / CURVE).exists()
    if (folder / POLICY).exists() and (not killed or _read_policy(folder)[1].checkpointed):
        raise LatentpilotError(
            f"{folder} holds an agent but no {CHECKPOINT}, so its training cannot be resumed. "
            "Choose another name, or replace it with --force."
        )
    return None


def _stored_layers(policy: Policy) -> tuple[tuple[str, ...], dict[str, Tensor]]:
    layers = {"lstm": policy.lstm} if policy.lstm else {}
    kinds = (*layers, *["linear"] * len(policy.layers))
    layers |= {str(index): layer for index, layer in enumerate(policy.layers)}
    return kinds, {f"{name}.{part}": layer[i] for name, layer in layers.items() for i, part in enumerate(_PARTS)}


def save_policy(folder: Path, policy: Policy, env_steps: int, round: int = 1) -> None:
    """The encoder of that `round` must be in the folder."""
    kinds, tensors = _stored_layers(policy)
    digests, checkpointed = _digests(folder, round), (folder / CHECKPOINT).exists()
    header = _PolicyHeader(kinds, policy.activation, policy.head, env_steps, round, digests, checkpointed)
    write_tensors(folder / POLICY, tensors, header)
    if round > 1:
        copy_file(encoder_path(folder, round), folder / ENCODER)


def _digests(folder: Path, round: int) -> tuple[int, ...]:
    return tuple(map(encoder_digest, dict.fromkeys([encoder_path(folder, round), folder / ENCODER])))


def _read_policy(folder: Path) -> tuple[dict[str, Tensor], _PolicyHeader]:
    return read_tensors(folder / POLICY, "policy", _PolicyHeader)


def _own_encoder(folder: Path, header: _PolicyHeader) -> Path:
    """`ENCODER`, to which users add a drift score, unless a kill has left it a round behind the policy."""
    path, digests = encoder_path(folder, header.round), _digests(folder, header.round)
    for file, digest, known in (
        (path, digests[0], header.encoders[:1]),
        (folder / ENCODER, digests[-1], header.encoders),
    ):
        if known and digest not in known:
            raise LatentpilotError(f"{file} is not the encoder that this agent learned on. Put its own back.")
    return folder / ENCODER if digests[0] == digests[-1] else path


def load_agent(path: PathLike, device: str = "cpu") -> Agent:
    """Load an agent's folder, or the folder of the run that made it. Nothing in it is unpickled or imported."""
    folder = current(Path(path))
    if (current(folder / "agent") / HEADER).is_file():
        folder = current(folder / "agent")
    if not (folder / HEADER).is_file():
        problem = f"is not an agent's folder: it has no {HEADER}" if folder.exists() else "does not exist"
        raise LatentpilotError(f"{folder} {problem}. Train one with latentpilot run or latentpilot train-agent.")
    interface = read_header(folder).interface
    if not (folder / POLICY).exists():
        raise LatentpilotError(f"{folder} has no policy yet: its training has just begun, or needs --resume.")
    tensors, header = _read_policy(folder)
    if isinstance(header.layers, tuple) and (unknown := set(header.layers) - {"lstm", "linear"}):
        raise LatentpilotError(f'{folder / POLICY} has a layer of the kind "{min(unknown)}". Upgrade latentpilot.')
    encoders = load_encoders(_own_encoder(folder, header), device)
    mismatch = LatentpilotError(f"{folder} is damaged: its {POLICY}, {ENCODER} and {HEADER} do not belong together.")
    try:
        count = header.layers.count("linear") if isinstance(header.layers, tuple) else header.layers
        layers = [(tensors[f"{index}.weight"], tensors[f"{index}.bias"]) for index in range(count)]
        lstm = (tensors["lstm.weight"], tensors["lstm.bias"]) if "lstm.weight" in tensors else None
        policy = Policy(layers, header.activation, header.head, interface.actions.classes, lstm)
        kinds, used = _stored_layers(policy)
        # The history is bounded before any memory is set aside for it.
        if (
            header.layers not in (kinds, count)
            or used.keys() != tensors.keys()
            or interface.history > policy.input_size
        ):
            raise mismatch
        agent = Agent(interface, encoders, policy, finished=True)
    except (KeyError, RuntimeError, IndexError, MemoryError) as error:
        raise mismatch from error
    if policy.input_size != agent.policy_input.size:
        raise mismatch
    return agent
