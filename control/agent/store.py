"""The agent folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...ae.encoder import Encoder
from ...ae.store import load_encoders, read_tensors, save_encoders, write_tensors
from ...data.errors import LatentpilotError
from ...data.system.files import ENCODER_MARK, Contents, PathLike, atomic, claim, current, marked, write_text
from ...data.system.stored import Count, Natural, Record, dump_header, parse_header
from ..config.settings import Activation, Settings
from .agent import Agent, Interface
from .policy import Head, Policy

KIND = "agent"
VERSION = 1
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
_LATER_ROUNDS = "encoder-[2-9].safetensors"
_MARKS = {
    HEADER: b'"kind": "agent"',
    **dict.fromkeys((POLICY, CHECKPOINT, ENCODER, _LATER_ROUNDS), ENCODER_MARK),
    **dict.fromkeys((PROGRESS, EVENTS), b"time/env_steps"),
    MODEL: b"_stable_baselines3_version",
    CURVE: b"Matplotlib",
}
AGENT_FILES = Contents(
    (POLICY, CHECKPOINT), (HEADER, ENCODER, _LATER_ROUNDS, MODEL, CURVE, PROGRESS, FRAMES), marked(_MARKS)
)


class Header(Record, frozen=True):
    interface: Interface
    seed: int
    # A record for people. Acting never reads it, so settings can change without changing the format.
    settings: dict[str, Any]
    kind: str = KIND
    version: int = VERSION


class _PolicyHeader(Record, frozen=True):
    layers: Count
    activation: Activation
    head: Head
    env_steps: Natural
    # Which encoder it acts on. Each has a file that never changes, so no kill can part a policy from its own.
    round: Count = 1
    kind: str = "policy"
    version: int = VERSION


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
        save_encoders(folder / ENCODER, encoders)


def read_header(folder: Path) -> Header:
    return parse_header((folder / HEADER).read_bytes(), Header, KIND, VERSION, folder / HEADER)


def resumable(folder: Path) -> Header | None:
    """The header of a training that can be carried on, or None if it must start afresh."""
    if (folder / CHECKPOINT).exists():
        return read_header(folder)
    if (folder / POLICY).exists():
        raise LatentpilotError(f"{folder} holds an agent but no {CHECKPOINT}, so its training cannot be resumed.")
    return None


def save_policy(folder: Path, policy: Policy, env_steps: int, round: int = 1) -> None:
    tensors = {
        f"{index}.{name}": tensor
        for index, layer in [*enumerate(policy.layers), *([("lstm", policy.lstm)] if policy.lstm else [])]
        for name, tensor in zip(("weight", "bias"), layer, strict=True)
    }
    header = _PolicyHeader(len(policy.layers), policy.activation, policy.head, env_steps, round)
    write_tensors(folder / POLICY, tensors, header)
    if round > 1:
        with atomic(folder / ENCODER) as temporary:
            shutil.copyfile(encoder_path(folder, round), temporary)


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
    tensors, text = read_tensors(folder / POLICY, "policy")
    header = parse_header(text, _PolicyHeader, "policy", VERSION, folder / POLICY)
    encoders = load_encoders(encoder_path(folder, header.round), device)
    mismatch = LatentpilotError(f"{folder} is damaged: its {POLICY}, {ENCODER} and {HEADER} do not belong together.")
    try:
        layers = [(tensors[f"{index}.weight"], tensors[f"{index}.bias"]) for index in range(header.layers)]
        lstm = (tensors["lstm.weight"], tensors["lstm.bias"]) if "lstm.weight" in tensors else None
        policy = Policy(layers, header.activation, header.head, interface.actions.classes, lstm)
        agent = Agent(interface, encoders, policy, finished=True)
    except (KeyError, RuntimeError, IndexError) as error:
        raise mismatch from error
    if policy.input_size != agent.policy_input.size:
        raise mismatch
    return agent
