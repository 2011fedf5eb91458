"""What can be wrong with an env, as data."""

from dataclasses import dataclass
from typing import Literal

from ..errors import LatentpilotError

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
