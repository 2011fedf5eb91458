"""DonkeyCar tubs.

Version 2 has a manifest, catalogs of one JSON record a line, and a folder of images. Version 1 is one flat folder
with a JSON file for each record.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import filter as matching
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from ..errors import LatentpilotError
from ..schema import IMAGE
from ..system.progress import say
from .listing import Listing
from .pixels import decode_image
from .recording import Entry, Moment, Picture, Recording, Skipped
from .text import UNREADABLE, lines, parse_json, read_json

_ACTION = ("user/angle", "user/throttle")
_IMAGE_TYPES = ("image", "image_array", "gray16_array")
_RECORD = re.compile(r"record_(\d+)\.json")
_BAD_RECORD = (*UNREADABLE, KeyError, TypeError, AttributeError, OverflowError)


class _Catalogs(msgspec.Struct):
    paths: list[str]
    current_index: int
    deleted_indexes: set[int]


class _Meta(msgspec.Struct):
    inputs: list[str]
    types: list[str]


def read_tubs(listing: Listing) -> Recording | None:
    tubs: list[_Tub1 | _Tub2] = []
    for folder, files in listing.folders.items():
        # The records are the sign of a tub, because many other programs write a manifest.json or a meta.json.
        if matching(files, "catalog_*.catalog*"):
            tubs.append(_Tub2(listing, folder))
        elif any(map(_RECORD.fullmatch, files)):
            tubs.append(_Tub1(listing, folder))
    if not tubs:
        return None
    return Recording(sum(tub.length for tub in tubs), (entry for tub in tubs for entry in tub.entries()), portable=True)


def _require(listing: Listing, folder: Path, file: str) -> Path:
    if file not in listing.folders[folder]:
        raise LatentpilotError(f"{listing.prefix(folder)}{file} is missing. Copy the whole tub again.")
    return folder / file


class _Inputs:
    """Reads the records of either version. `index` names the file that lists the inputs."""

    def __init__(self, listing: Listing, images: Path, meta: _Meta, index: str) -> None:
        if len(meta.inputs) != len(meta.types):
            raise LatentpilotError(f"{index} lists {len(meta.inputs)} inputs but {len(meta.types)} types. Correct it.")
        types = dict(zip(meta.inputs, meta.types, strict=True))
        cameras = [name for name, kind in types.items() if kind in _IMAGE_TYPES]
        if not cameras:
            raise LatentpilotError(f"{index} lists no camera among its inputs.")
        self._cameras = {IMAGE if len(cameras) == 1 else name: name for name in cameras}
        self._sensors = [name for name, kind in types.items() if kind != "str" and name not in (*cameras, *_ACTION)]
        self._prefix, self._place = listing.prefix(images), f"{images}{os.sep}"

    def read(self, record: dict[str, Any]) -> tuple[dict[str, Picture], dict[str, ArrayLike]]:
        values: dict[str, ArrayLike] = {
            f"sensors/{name}": numbers for name in self._sensors if (numbers := _numeric(record.get(name))) is not None
        }
        if (action := [record.get(name) for name in _ACTION]) != [None, None]:
            values["action"] = np.array(action, np.float64)
        return {key: self._picture(record[name]) for key, name in self._cameras.items()}, values

    def _picture(self, file: str) -> Picture:
        if "/" in file or "\\" in file or ":" in file:
            path = PureWindowsPath(file)
            if ".." in path.parts:
                raise LatentpilotError(f"a record names the image {file}, which is outside the tub. Correct it.")
            # Early versions wrote the whole path that the image had on the car.
            file = path.name if path.anchor else path.as_posix()
        return Picture(self._prefix + file, partial(decode_image, self._place + file))


def _numeric(value: Any) -> ArrayLike | None:
    """A tub's lists may hold anything, such as labels."""
    try:
        array = np.array(value, np.float64)
    except (ValueError, TypeError):
        return None
    return array if value is not None and array.size else None


class _Tub1:
    def __init__(self, listing: Listing, folder: Path) -> None:
        self._folder, self._prefix, self._files = folder, listing.prefix(folder), listing.folders[folder]
        meta = read_json(_require(listing, folder, "meta.json"), _Meta, name := f"{self._prefix}meta.json")
        self._inputs = _Inputs(listing, folder, meta, name)
        self._excluded: set[int] = set()
        if "exclude.json" in self._files:
            self._excluded = read_json(folder / "exclude.json", set[int], f"{self._prefix}exclude.json")
        self.length = sum(1 for _ in self._records())

    def _records(self) -> Iterator[tuple[int, str]]:
        found = ((int(match[1]), file) for file in self._files if (match := _RECORD.fullmatch(file)))
        return ((index, file) for index, file in found if index not in self._excluded)

    def entries(self) -> Iterator[Entry]:
        episode, previous, place = 0, -1, f"{self._folder}{os.sep}"
        for index, file in self._records():
            episode, previous = episode + (index != previous + 1), index
            try:
                with open(place + file, encoding="utf-8-sig", errors="replace") as text:
                    entry = Moment((place, episode), *self._inputs.read(parse_json(text.read())))
            except _BAD_RECORD:
                entry = Skipped(self._prefix + file)
            yield entry


class _Tub2:
    def __init__(self, listing: Listing, folder: Path) -> None:
        self._folder, self._prefix = folder, listing.prefix(folder)
        self._manifest = f"{self._prefix}manifest.json"
        try:
            five = [parse_json(line) for _, line in lines(_require(listing, folder, "manifest.json"))]
            form = tuple[list[str], list[str], Any, Any, _Catalogs]
            inputs, types, _, _, self._catalogs = msgspec.convert(five, form, strict=False)
        except UNREADABLE as error:
            raise LatentpilotError(
                f"{self._manifest} is not the five lines of UTF-8 JSON that a tub has ({error}). "
                "Copy it again, or import the tub's images folder alone."
            ) from error
        self._inputs = _Inputs(listing, folder / "images", _Meta(inputs, types), self._manifest)
        self.length = self._catalogs.current_index - len(self._catalogs.deleted_indexes)
        for catalog in self._catalogs.paths:
            _require(listing, folder, catalog)

    def entries(self) -> Iterator[Entry]:
        episode, previous, damaged, session, place = 0, -1, 0, None, str(self._folder)
        missing = self._catalogs.current_index
        for catalog in self._catalogs.paths:
            for number, line in lines(self._folder / catalog):
                missing -= 1
                try:
                    record = parse_json(line)
                    index = msgspec.convert(record["_index"], int, strict=False)
                    if index in self._catalogs.deleted_indexes:
                        continue
                    pictures, values = self._inputs.read(record)
                except _BAD_RECORD:
                    damaged += 1
                    yield Skipped(f"{self._prefix}{catalog} line {number}")
                    continue
                # Damaged lines account for a gap, unless the driver had deleted those records anyway.
                gap = range(previous + 1, index)
                unbroken = previous < index <= previous + 1 + damaged and self._catalogs.deleted_indexes.isdisjoint(gap)
                episode += not unbroken or record.get("_session_id") != session
                previous, damaged, session = index, 0, record.get("_session_id")
                yield Moment((place, episode), pictures, values)
        if missing > 0:
            say(f"The catalogs lack {missing:,} of the records that {self._manifest} counts.")
