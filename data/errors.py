"""The errors that users can act on, and what can be wrong with an env or an encoder."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Literal


class LatentpilotError(Exception):
    """A mistake or a fault outside latentpilot. The message names the thing, the cause and the way out."""


def install_hint(extra: str) -> str:
    return f'In your latentpilot checkout, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LatentpilotError(f"{purpose} needs the {extra} extra ({error}).\n{install_hint(extra)}") from error


EnvFault = Literal["black", "frozen", "noise", "values", "dtype", "shape", "reward", "actions", "goal", "error"]
EncoderFault = Literal["format", "range", "bgr", "flipped", "scene", "features"]


@dataclass(frozen=True)
class Fault:
    """A `fatal` fault is certain to waste a run, so it stops one."""

    kind: EnvFault | EncoderFault
    problem: str
    fix: str
    fatal: bool = False

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}"


class FaultError(LatentpilotError):
    """A fault that play cannot go on with."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault
