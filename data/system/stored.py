"""Versioned JSON headers, as every latentpilot file carries."""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from ..errors import LatentpilotError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Immutable data that is checked whenever it is read from a file or an option."""


class _Stamp(msgspec.Struct):
    kind: str
    version: int


def dump_header(header: Record) -> str:
    return msgspec.json.format(msgspec.json.encode(header)).decode()


def parse_header(text: str | bytes, header: type[T], kind: str, version: int, path: Path) -> T:
    """Read the header of a `kind` of file, refusing other kinds and versions newer than `version`."""
    try:
        stamp = msgspec.json.decode(text, type=_Stamp)
        if stamp.kind != kind:
            raise LatentpilotError(f"{path} holds a latentpilot {stamp.kind}, not the {kind} that is needed here.")
        if stamp.version > version:
            raise LatentpilotError(
                f"{path} is in {kind} format {stamp.version}, and this latentpilot reads up to {version}. "
                "Upgrade latentpilot."
            )
        return msgspec.json.decode(text, type=header)
    except msgspec.DecodeError as error:
        raise LatentpilotError(f"{path} is damaged: its {kind} header cannot be read ({error}).") from error
