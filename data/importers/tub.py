"""DonkeyCar tubs.

Version 2 has a manifest, catalogs of one JSON record a line, and a folder of images. Version 1 is one flat folder
with a JSON file for each record.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import filter as matching
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from ..errors import LatentpilotError
from .arrays import lone
from .decoding import decode_image
from .recording import UNREADABLE, Entry, Listing, Moment, Picture, Recording, Skipped, lines, parse_json

_AXES = (("steering", "angle"), ("throttle",))
_USER_THROTTLE = ("user", "local_angle")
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


class _Tub(NamedTuple):
    """Either version, by its index file's `name`.

    `records` gives each record's name, its JSON, and its number if that is not in the JSON.
    """

    name: str
    meta: _Meta
    images: Path
    paths: list[Path]
    total: int
    deleted: set[int]
    records: Callable[[], Iterator[tuple[str, str, int | None]]]


def read_tubs(listing: Listing) -> Recording | None:
    tubs: list[_Tub] = []
    for folder, files in listing.folders.items():
        # The records are the sign of a tub, because many other programs write a manifest.json or a meta.json.
        if catalogs := matching(files, "catalog_*.catalog*"):
            if any(any(lines(folder / file)) for file in matching(catalogs, "*.catalog")):
                tubs.append(_version_2(listing, folder))
            else:
                listing.note(f"The tub of {listing.prefix(folder)}{catalogs[0]} has no records, so it is skipped.")
        elif any(map(_RECORD.fullmatch, files)):
            tubs.append(_version_1(listing, folder))
    if not tubs:
        return None
    if deleted := sum(len(tub.deleted) for tub in tubs):
        listing.note(f"Records that were deleted in DonkeyCar are left out: {deleted:,}.")
    entries = (entry for tub in tubs for entry in _entries(listing, tub))
    paths = [path for tub in tubs for path in (tub.images, *tub.paths)]
    return Recording(sum(tub.total for tub in tubs) - deleted, entries, paths, portable=True)


def _require(listing: Listing, folder: Path, file: str) -> Path:
    if file not in listing.folders[folder]:
        raise LatentpilotError(f"{listing.prefix(folder)}{file} is missing. Copy the whole tub again.")
    return folder / file


def _version_1(listing: Listing, folder: Path) -> _Tub:
    prefix, files, place = listing.prefix(folder), listing.folders[folder], f"{folder}{os.sep}"
    meta = listing.json(_require(listing, folder, "meta.json"), _Meta)
    excluded = listing.json(folder / "exclude.json", set[int]) if "exclude.json" in files else ()

    def records() -> Iterator[tuple[str, str, int]]:
        for match in filter(None, map(_RECORD.fullmatch, files)):
            with open(place + match[0], encoding="utf-8-sig", errors="replace") as text:
                yield prefix + match[0], text.read(), int(match[1])

    count = sum(1 for _ in filter(_RECORD.fullmatch, files))
    return _Tub(f"{prefix}meta.json", meta, folder, [], count, set(excluded), records)


def _version_2(listing: Listing, folder: Path) -> _Tub:
    prefix, manifest = listing.prefix(folder), _require(listing, folder, "manifest.json")
    form = "the five lines of UTF-8 JSON that a tub has, though its images folder can be imported alone"
    inputs, types, _, _, catalogs = listing.json(manifest, tuple[list[str], list[str], Any, Any, _Catalogs], form)
    files = [_require(listing, folder, catalog) for catalog in catalogs.paths]

    def records() -> Iterator[tuple[str, str, None]]:
        for file in files:
            name = prefix + file.name
            yield from ((f"{name} line {number}", line, None) for number, line in lines(file))

    paths = [manifest, *files, *(file.with_suffix(".catalog_manifest") for file in files)]
    index, meta = listing.name(manifest), _Meta(inputs, types)
    return _Tub(index, meta, folder / "images", paths, catalogs.current_index, catalogs.deleted_indexes, records)


def _entries(listing: Listing, tub: _Tub) -> Iterator[Entry]:
    inputs = _Inputs(listing, tub)
    if not inputs.cameras:
        yield Skipped(tub.name, "It lists no camera among its inputs, or the images are not there.")
        return
    episode, previous, damaged, session, missing = 0, -1, 0, None, tub.total
    for name, text, index in tub.records():
        missing -= 1
        try:
            record = parse_json(text)
            index = msgspec.convert(record["_index"], int, strict=False) if index is None else index
            if index in tub.deleted:
                continue
            pictures, values = inputs.read(record)
        except _BAD_RECORD:
            damaged += 1
            yield Skipped(name)
            continue
        # Damaged records account for a gap, unless the driver had deleted those anyway.
        unbroken = previous < index <= previous + 1 + damaged and tub.deleted.isdisjoint(range(previous + 1, index))
        episode += not unbroken or record.get("_session_id") != session
        previous, damaged, session = index, 0, record.get("_session_id")
        yield Moment((tub.name, episode), pictures, values)
    if missing > 0:
        listing.note(f"The catalogs lack {missing:,} of the records that {tub.name} counts.")


class _Inputs:
    """Reads a record by what its tub declares."""

    def __init__(self, listing: Listing, tub: _Tub) -> None:
        inputs, types, self._note = tub.meta.inputs, tub.meta.types, listing.note
        if len(inputs) != len(types):
            raise LatentpilotError(f"{tub.name} lists {len(inputs)} inputs but {len(types)} types. Correct it.")
        self._prefix, self._place = listing.prefix(tub.images), f"{tub.images}{os.sep}"
        cameras = [name for name, kind in zip(inputs, types, strict=True) if kind in _IMAGE_TYPES]
        self.cameras = lone({name: name for name in cameras if len(cameras) == 1 or self._recorded(tub, name)})

        def declared(source: str) -> list[str | None]:
            return [next((source + name for name in names if source + name in inputs), None) for names in _AXES]

        # Names with no prefix are what DonkeyCar's DriveMode sent to the motors.
        self._sent, self._user, self._pilot = declared(""), declared("user/"), declared("pilot/")
        axes = [list(filter(None, names)) for names in zip(self._sent, self._user, self._pilot, strict=True)]
        if lacking := [names[0] for names, found in zip(_AXES, axes, strict=True) if not found]:
            self._note(f"A tub has no {' or '.join(lacking)} among its inputs, so that is stored as unknown.")
        others = (*cameras, "user/mode", *(found[0] for found in axes if len(found) == 1))
        self._sensors = {name: kind != "str" for name, kind in zip(inputs, types, strict=True) if name not in others}

    def _recorded(self, tub: _Tub, camera: str) -> bool:
        for _, text, _ in tub.records():
            with suppress(*_BAD_RECORD):
                if os.path.exists(self._place + _file(parse_json(text)[camera])):
                    return True
        self._note(f'The camera "{camera}" of {tub.name} is left out, as none of its images is there.')
        return False

    def read(self, record: dict[str, Any]) -> tuple[dict[str, Picture], dict[str, ArrayLike]]:
        values: dict[str, ArrayLike] = {}
        for name, numeric in self._sensors.items():
            if (value := record.get(name)) not in (None, []):
                if numeric and (numbers := _numbers(value)) is not None:
                    values[f"sensors/{name}"] = numbers
                else:
                    self._note(f'"{name}" is left out where it is not numbers.')
        mode = str(record.get("user/mode") or ("user" if any(self._user) else "local")).strip().lower()
        action = [self._applied(record, 0, mode != "user"), self._applied(record, 1, mode not in _USER_THROTTLE)]
        if action != [None, None]:
            values["action"] = np.array(action, np.float64)
        files = {key: _file(record[name]) for key, name in self.cameras.items()}
        return {k: Picture(self._prefix + f, partial(decode_image, self._place + f)) for k, f in files.items()}, values

    def _applied(self, record: dict[str, Any], axis: int, piloted: bool) -> Any:
        """One axis of the action, as DriveMode chooses it."""
        if self._sent[axis] or not piloted:
            return record.get(self._sent[axis] or self._user[axis] or "")
        if (name := self._pilot[axis]) is None:
            self._note("Where the autopilot drove, a tub lacks its commands, so they are stored as unknown.")
            return None
        self._note("Where the autopilot drove, the action is its command, without the car's AI_THROTTLE_MULT.")
        return record.get(name) or 0.0


def _file(file: str) -> str:
    if "/" not in file and "\\" not in file and ":" not in file:
        return file
    path = PureWindowsPath(file)
    if ".." in path.parts:
        raise LatentpilotError(f"a record names the image {file}, which is outside the tub. Correct it.")
    # Early versions wrote the whole path that the image had on the car.
    return path.name if path.anchor else path.as_posix()


def _numbers(value: Any) -> ArrayLike | None:
    """A tub's lists may hold anything, such as labels."""
    try:
        return np.array(value, np.float64)
    except (ValueError, TypeError):
        return None
