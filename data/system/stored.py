"""Versioned JSON headers, as every latentpilot file carries."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ..errors import LatentpilotError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
# The formats that are written, and the newest that are read. They are here so that `info` needs no torch.
VERSIONS = {"encoder": 2, "checkpoint": 2, "agent": 2, "policy": 2}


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
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LatentpilotError(f"{path} is damaged: its {kind} header cannot be read ({error}).") from error


def check_unchanged(
    earlier: Any, now: Any, subject: str, advice: str, fixed: Sequence[str] = ("*",), free: Sequence[str] = ()
) -> None:
    """Refuse the first difference between two trees whose dotted name matches a glob of `fixed` and none of `free`."""
    for name, was, value in _differences(*msgspec.json.decode(msgspec.json.encode([earlier, now]))):
        if any(fnmatchcase(name, glob) for glob in fixed) and not any(fnmatchcase(name, glob) for glob in free):
            raise LatentpilotError(f"{subject} with another {name} ({was}, not {value}). {advice}")


def _differences(first: Any, second: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from _differences(first.get(key), second.get(key), f"{name}.{key}".lstrip("."))
    elif first != second:
        yield name, first, second
