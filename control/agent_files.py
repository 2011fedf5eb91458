"""The agent folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..ae.encoder import Encoder
from ..ae.store import load_encoders, read_tensors, save_encoders, write_tensors
from ..data.errors import LatentpilotError
from ..data.files import Contents, PathLike, atomic
from ..data.stored import Count, Natural, Record, dump_header, parse_header
from .agent import Agent, Interface
from .policy import Head, Policy
from .settings import Activation, Settings

KIND = "agent"
VERSION = 1
POLICY = "policy.safetensors"
HEADER = "agent.json"
ENCODER = "encoder.safetensors"
MODEL = "model.zip"
CURVE = "curve.png"
AGENT_FILES = Contents(HEADER, POLICY, (ENCODER, MODEL, CURVE, "progress.csv", "events.out.tfevents.*"))


class _Header(Record, frozen=True):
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
    kind: str = "policy"
    version: int = VERSION


def start_folder(
    folder: Path, interface: Interface, encoders: Mapping[str, Encoder], settings: Settings, seed: int
) -> None:
    """Write what stays the same throughout training. The folder is an agent once `save_policy` has run."""
    save_encoders(folder / ENCODER, encoders)
    with atomic(folder / HEADER) as temporary:
        temporary.write_text(dump_header(_Header(interface, seed, msgspec.to_builtins(settings))) + "\n", "utf-8")


def save_policy(folder: Path, policy: Policy, env_steps: int) -> None:
    tensors = {
        f"{index}.{name}": tensor
        for index, layer in enumerate(policy.layers)
        for name, tensor in zip(("weight", "bias"), layer, strict=True)
    }
    write_tensors(
        folder / POLICY, tensors, _PolicyHeader(len(policy.layers), policy.activation, policy.head, env_steps)
    )


def load_agent(path: PathLike, device: str = "cpu") -> Agent:
    """Load an agent's folder, or the folder of the run that made it. Nothing in it is unpickled or imported."""
    folder = Path(path)
    if (folder / "agent" / HEADER).is_file():
        folder /= "agent"
    if not (folder / HEADER).is_file():
        problem = f"is not an agent's folder: it has no {HEADER}" if folder.exists() else "does not exist"
        raise LatentpilotError(f"{folder} {problem}. Train one with latentpilot run or latentpilot train-agent.")
    interface = parse_header((folder / HEADER).read_bytes(), _Header, KIND, VERSION, folder / HEADER).interface
    tensors, text = read_tensors(folder / POLICY, "policy")
    header = parse_header(text, _PolicyHeader, "policy", VERSION, folder / POLICY)
    encoders = load_encoders(folder / ENCODER, device)
    mismatch = LatentpilotError(f"{folder} is damaged: its {POLICY}, {ENCODER} and {HEADER} do not belong together.")
    try:
        layers = [(tensors[f"{index}.weight"], tensors[f"{index}.bias"]) for index in range(header.layers)]
        agent = Agent(interface, encoders, Policy(layers, header.activation, header.head, interface.actions.classes))
    except KeyError as error:
        raise mismatch from error
    if layers[0][0].shape[1] != agent.policy_input.size:
        raise mismatch
    return agent
