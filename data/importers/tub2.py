"""DonkeyCar tubs of version 2: a manifest, catalogs of one JSON record a line, and a folder of images."""

import itertools
import json
from collections.abc import Iterator
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from ..errors import LatentpilotError
from ..progress import say
from ..schema import IMAGE
from .listing import Listing
from .pixels import decode_image
from .recording import Moment, Picture, Recording, Skipped

_ACTION = ("user/angle", "user/throttle")
_IMAGE_TYPES = ("image_array", "gray16_array")


class _Catalogs(msgspec.Struct):
    paths: list[str]
    current_index: int
    deleted_indexes: set[int]


def read_tubs(listing: Listing) -> Recording | None:
    # The catalogs are the sign of a tub, because many other programs write a manifest.json.
    tubs = [_Tub(listing, folder) for folder, files in listing.folders.items() if matching(files, "catalog_*.catalog*")]
    if not tubs:
        return None
    return Recording(sum(tub.length for tub in tubs), itertools.chain.from_iterable(tub.entries() for tub in tubs))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


class _Tub:
    def __init__(self, listing: Listing, folder: Path) -> None:
        self._listing = listing
        self._folder = folder
        self._images = (folder / "images").resolve()
        types, self._catalogs = self._read_manifest()
        self.length = self._catalogs.current_index - len(self._catalogs.deleted_indexes)
        inputs = [name for name, kind in types.items() if kind in _IMAGE_TYPES]
        self._cameras = {IMAGE if len(inputs) == 1 else name: name for name in inputs}
        self._sensors = [name for name, kind in types.items() if kind != "str" and name not in (*inputs, *_ACTION)]
        if not inputs:
            raise LatentpilotError(f"{self._name('manifest.json')} lists no camera among its inputs.")
        for catalog in self._catalogs.paths:
            self._require(catalog)

    def _name(self, file: str) -> str:
        return self._listing.name(self._folder / file)

    def _require(self, file: str) -> Path:
        if file not in self._listing.folders[self._folder]:
            raise LatentpilotError(f"{self._listing.name(self._folder)}/{file} is missing. Copy the whole tub again.")
        return self._folder / file

    def _read_manifest(self) -> tuple[dict[str, str], _Catalogs]:
        try:
            lines = [json.loads(line) for _, line in _lines(self._require("manifest.json"))]
            inputs, types, _, _, catalogs = msgspec.convert(lines, tuple[list[str], list[str], Any, Any, _Catalogs])
            return dict(zip(inputs, types, strict=True)), catalogs
        except (ValueError, msgspec.ValidationError) as error:
            raise LatentpilotError(
                f"{self._name('manifest.json')} is not the five lines of UTF-8 JSON that a tub has ({error}). "
                "Copy it again, or import the tub's images folder alone."
            ) from error

    def entries(self) -> Iterator[Moment | Skipped]:
        episode, expected, session = 0, 0, None
        missing = self._catalogs.current_index
        for catalog in self._catalogs.paths:
            for number, line in _lines(self._folder / catalog):
                missing -= 1
                try:
                    # Not msgspec's parser, which refuses the NaN that DonkeyCar may write.
                    record = json.loads(line)
                    index = msgspec.convert(record["_index"], int, strict=False)
                    if index in self._catalogs.deleted_indexes:
                        continue
                    pictures = {key: self._picture(record[name]) for key, name in self._cameras.items()}
                    values = self._values(record)
                except (ValueError, KeyError, TypeError, msgspec.ValidationError):
                    expected += 1
                    yield Skipped(f"{self._name(catalog)} line {number}")
                    continue
                episode += index != expected or record.get("_session_id") != session
                expected, session = index + 1, record.get("_session_id")
                yield Moment((self._folder, episode), pictures, values)
        if missing > 0:
            say(f"The catalogs lack {missing:,} of the records that {self._name('manifest.json')} counts.")

    def _picture(self, file: str) -> Picture:
        path = (self._images / file).resolve()
        if not path.is_relative_to(self._images):
            raise LatentpilotError(f"a record names the image {file}, which is outside the tub. Correct its catalog.")
        return Picture(self._name(f"images/{path.relative_to(self._images)}"), partial(decode_image, path))

    def _values(self, record: dict[str, Any]) -> dict[str, ArrayLike]:
        values: dict[str, ArrayLike] = {
            f"sensors/{name}": numbers for name in self._sensors if (numbers := _numeric(record.get(name))) is not None
        }
        action = np.array([record.get(name) for name in _ACTION], np.float64)
        if not np.isnan(action).all():
            values["action"] = action
        return values


def _numeric(value: Any) -> ArrayLike | None:
    """A tub's lists may hold anything, such as labels."""
    try:
        array = np.array(value, np.float64)
    except (ValueError, TypeError):
        return None
    return array if value is not None and array.size else None
