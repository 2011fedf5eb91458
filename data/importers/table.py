"""A CSV file with a row for each frame, as people and spreadsheets write them."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import LatentpilotError
from .columns import Columns, role_of
from .decoding import IMAGE_ENDINGS
from .listing import Listing, has_ending
from .recording import Notes, Skipped

ENDINGS = (".csv", ".tsv")
# The Udacity simulator's driving_log.csv has these columns, and no header.
_UDACITY = ["center", "left", "right", "steering", "throttle", "brake", "speed"]
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_UNKNOWN = ("", "-", "na", "n/a", "#n/a", "none", "null")


class Table(NamedTuple):
    """`lines` are the rows' places in the file, and `skipped` the lines below the header that are no row."""

    name: str
    lines: list[int]
    cells: dict[str, tuple[str, ...]]
    skipped: list[Skipped]

    def numbers(self, keys: list[str], note: Notes) -> Columns:
        """Those of these columns that are numbers. An episode's name becomes one."""
        columns: Columns = {}
        for key in keys:
            cells = self.cells[key]
            values = list(map(number, cells))
            bad = [row for row, value in enumerate(values) if value is None]
            if bad and role_of(key) == "episode":
                columns[key] = np.unique(cells, return_inverse=True)[1]
            elif all(value is None or math.isnan(value) for value in values):
                note(f'"{key}" is left out, as it is not numbers.')
            elif bad or (bad := _ambiguous(cells)):
                raise LatentpilotError(
                    f'{self.name} line {self.lines[bad[0]]} has "{cells[bad[0]]}" among the numbers of "{key}". '
                    "Write it as 1234.5 is written, or leave the cell empty."
                )
            else:
                columns[key] = np.array(values)
        return columns


def number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan if cell.lower() in _UNKNOWN else _WORDS.get(cell.lower())


def _ambiguous(cells: tuple[str, ...]) -> list[int]:
    """The rows whose comma may part thousands, unless another row shows it to be a decimal one."""
    commas = [row for row, cell in enumerate(cells) if "," in cell]
    return commas if all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cells[row]) for row in commas) else []


def is_image(cell: str) -> bool:
    return has_ending(cell, IMAGE_ENDINGS)


def read_table(listing: Listing, path: Path) -> Table | None:
    """None if it names no images and is not a table of numbers either."""
    name, text = listing.name(path), path.read_text("utf-8-sig", "replace")
    if "\0" in text:
        raise LatentpilotError(f"{name} is not UTF-8 text. Save it as CSV in UTF-8, or move it away.")
    lines = text.splitlines(keepends=True)
    delimiter = max("\t;|,", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise LatentpilotError(f"{name} line {reader.line_num} is not CSV ({error}). Correct it.") from error
    rows = {line: row for line, row in numbered if any(row)}
    naming = [line for line, row in rows.items() if any(map(is_image, row))]
    data = naming or [line for line, row in rows.items() if any(cell and number(cell) is not None for cell in row)]
    if not data:
        return None
    first = rows[data[0]]
    # A title may stand above the header, and units below it.
    above = [row for line, row in rows.items() if line < data[0] and 2 * _width(row) > _width(first)]
    if above:
        header = max(above, key=_width)
        header = [key or f"column_{place}" for place, key in enumerate(header[: _width(header)], 1)]
    elif sum(map(is_image, first[:3])) == 3 or (name.endswith("driving_log.csv") and is_image(first[0])):
        header = _UDACITY
    else:
        header = [f"column_{place + 1}" for place in range(max(_width(rows[line]) for line in data))]
        if naming:
            listing.note(f"{name} has no header, so its columns are numbered. Add one that names the actions.")
    twice = [key for key in header if header.count(key) > 1]
    wide = [line for line in data if _width(rows[line]) > len(header)]
    if (twice or wide) and not naming:
        return None
    if twice:
        raise LatentpilotError(f'{name} has two columns named "{twice[0]}". Rename one.')
    if wide:
        raise LatentpilotError(
            f"{name} line {wide[0]} has {_width(rows[wide[0]])} cells for {len(header)} columns ({', '.join(header)}). "
            "Name each in a header, and write numbers with a decimal point."
        )
    whole = [line for line in data if len(rows[line]) >= len(header)]
    odd = sorted({line for line in rows if line >= data[0]} - set(whole))
    skipped = [Skipped(f"{name} line {line}", f"Give it a cell for each of {', '.join(header)}.") for line in odd]
    cells = {key: tuple(rows[line][place] for line in whole) for place, key in enumerate(header)}
    return Table(name, whole, cells, skipped)


def _width(row: list[str]) -> int:
    """Without the empty cells at its end."""
    return max(place for place, cell in enumerate(row, 1) if cell)
