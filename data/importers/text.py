"""The JSON files that describe a recording."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import LatentpilotError

T = TypeVar("T")
# json recurses once for each level of nesting.
UNREADABLE = (ValueError, RecursionError, msgspec.ValidationError)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'"{next(key for index, key in enumerate(keys) if key in keys[:index])}" is given twice')
    return table


# Not msgspec's parser, which refuses the NaN that Python programs write.
parse_json = json.JSONDecoder(object_pairs_hook=_once_each).decode


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def read_json(path: Path, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(parse_json(path.read_text("utf-8-sig")), kind, strict=False)
    except UNREADABLE as error:
        raise LatentpilotError(f"{name} is not the UTF-8 JSON that it should be ({error}). Copy it again.") from error
