"""Folders of image files, perhaps with a CSV table of their actions and sensors.

Each folder is an episode, and NAME.CAMERA.png files side by side are cameras. A table that names images says more.
"""

import csv
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import LatentpilotError
from ..schema import IMAGE
from .arrays import Camera, Columns, lone, moments, plain, role_of, without_next
from .decoding import IMAGE_ENDINGS, decode_image, image_kind
from .recording import Entry, Listing, Moment, Notes, Picture, Recording, Skipped, has_ending, in_order, lost, some

_VIEW = r"(?P<camera>cent(?:er|re)|left|right|front|rear|top|side|wrist|rgb|colou?r|depth|cam(?:era)?\d)"
_LABELLED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"(?P<at>.+)\.(?P<camera>[^\W\d][\w-]*)", rf"(?P<at>.+)[_-]{_VIEW}", rf"{_VIEW}[_-](?P<at>.+)")
]
_ANY_LABEL = re.compile(rf"\.[^\W\d][\w-]*\.|{_VIEW}", re.IGNORECASE)
_CLOCK = re.compile(r"t|time(stamp)?(_\w+)?|step|frame(_?(id|index|idx|number))?")
_KEY = re.compile(rf"{_CLOCK.pattern}|id|index|(ima?ge?|file)?_?(name|id)?")

_TABLE_ENDINGS = (".csv", ".tsv")
# The Udacity simulator's driving_log.csv has these columns, and no header.
_UDACITY = ["center", "left", "right", "steering", "throttle", "brake", "speed"]
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_UNKNOWN = ("", "-", "na", "n/a", "#n/a", "none", "null")

# Each folder's images, by what goes before their names.
Folders = dict[str, list[str]]
# One moment's files by camera, as `Listing.name` gives them.
Files = dict[str, str]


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


def read_image_folder(listing: Listing) -> Recording:
    folders = {listing.prefix(folder): list(filter(is_image, files)) for folder, files in listing.folders.items()}
    folders = {prefix: files for prefix, files in folders.items() if files}
    length = sum(map(len, folders.values()))
    logs: dict[Path, tuple[Table, list[Files]]] = {}
    named: set[str] = set()
    paths = listing.ending_in(_TABLE_ENDINGS)
    # A table that is named like an image belongs to that one frame, as a lidar's scan does.
    stems = {file.rpartition(".")[0] for files in folders.values() for file in files} if paths else ()
    for path in (path for path in paths if path.stem not in stems):
        rows = _pair(listing, path, table, folders) if (table := _read_table(listing, path)) else []
        # A second table of the same images would give them twice.
        if table and rows and named.isdisjoint(files := {file for row in rows for file in row.values() if file}):
            logs[path] = table, rows
            named |= files
    cameras = list(next(iter(logs.values()))[1][0]) if logs else _cameras(listing, folders)
    # A folder that no table speaks of is still an episode, if it can have the same cameras.
    rest = {prefix: files for prefix, files in folders.items() if not any(prefix + file in named for file in files)}
    if logs and rest and set(_cameras(listing, rest)) != set(cameras):
        rest = {}
    if left := [p + file for p, files in folders.items() if p not in rest for file in files if p + file not in named]:
        listing.note(f"Images that no table lists are left out: {some(left)}.")
    entries = _entries(listing, logs.values(), rest, cameras)
    return Recording((length - len(left)) // len(cameras), entries, list(logs), portable=True)


def _split(file: str) -> tuple[str, str]:
    """A file's moment and camera: "7.depth.png" gives ("7", "depth"), and "7.25.png" gives ("7.25", IMAGE)."""
    stem = file.rpartition(".")[0]
    match = next(filter(None, (pattern.fullmatch(stem) for pattern in _LABELLED)), None)
    return (match["at"], match["camera"]) if match else (stem, IMAGE)


def _cameras(listing: Listing, folders: Folders) -> list[str]:
    """A label is a camera if most moments have it, so that other words in names are not mistaken for one."""
    if not any(_ANY_LABEL.search("/".join(files)) for files in folders.values()):
        return [IMAGE]
    labels = Counter(label for files in folders.values() for _, label in dict.fromkeys(map(_split, files)))
    moments = sum(len({_split(file)[0] for file in files}) for files in folders.values())
    if len(cameras := [label for label, count in labels.items() if 2 * count > moments]) < 2:
        return [IMAGE]
    listing.note(f"By their names, the images are of the cameras {', '.join(cameras)}.")
    return cameras


def _by_moment(prefix: str, files: list[str], cameras: list[str]) -> Iterator[Files]:
    """Each moment's files. One that has no place among the cameras comes alone."""
    if len(cameras) == 1:
        yield from ({cameras[0]: prefix + file} for file in files)
        return
    moments: dict[str, Files] = {}
    for file in files:
        moment, label = _split(file)
        if label not in cameras or moments.setdefault(moment, {}).setdefault(label, prefix + file) != prefix + file:
            yield {label: prefix + file}
    yield from moments.values()


def _pair(listing: Listing, path: Path, table: Table, folders: Folders) -> list[Files]:
    """Each row's files, with "" for one that is absent. Empty if the table is not about these images."""
    here = listing.prefix(path.parent)
    # lap1.csv is about lap1/ if there is one, and any table about the images below it if there are some.
    scopes = ({p: f for p, f in folders.items() if p.startswith(top)} for top in (f"{here}{path.stem}/", here, ""))
    scope = next(filter(None, scopes))
    if keys := [key for key, cells in table.cells.items() if any(map(is_image, cells))]:
        found = _find(table, keys, here, scope)
        if absent := [key for key in keys if not any(found[key])]:
            listing.note(f"Left out of {table.name}, as none of their images is there: {', '.join(absent)}.")
        columns = lone({key: found[key] for key in keys if key not in absent})
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    cameras = _cameras(listing, scope)
    whole = [each for p, files in scope.items() for each in _by_moment(p, files, cameras) if len(each) == len(cameras)]
    stems = [_split(each[cameras[0]].rpartition("/")[2])[0] for each in whole]
    by_stem, by_number = _if_unique(stems, whole), _if_unique(map(_last_number, stems), whole)
    for key in (key for key in table.cells if _KEY.fullmatch(plain(key))):
        rows = [by_stem.get(cell) or by_number.get(_last_number(cell)) for cell in table.cells[key]]
        # With a row for each image, numbers that do not all match are counted from another start.
        if rows and (all(rows) or (len(rows) != len(whole) and 2 * rows.count(None) < len(rows))):
            listing.note(f'Rows are paired with images by "{key}" and each image\'s name.')
            return [row or dict.fromkeys(cameras, "") for row in rows]
    if len(table.lines) == len(whole) and not table.skipped:
        listing.note("A table names no images but has a row for each, so they are paired in order.")
        return whole
    listing.note(f"{table.name} has {len(table.lines):,} rows for {len(whole):,} images. Name each row's image in it.")
    return []


def _if_unique(keys: Iterable[Hashable], files: list[Files]) -> dict[Hashable, Files]:
    found = dict(zip(keys, files, strict=True))
    return found if len(found) == len(files) else {}


def _last_number(text: str) -> float | None:
    return number(found[-1]) if (found := re.findall(r"\d+(?:[.,]\d+)?", text)) else None


def _find(table: Table, keys: list[str], here: str, scope: Folders) -> dict[str, list[str]]:
    """The files that these columns name. A path may be another computer's, so it is matched from its end."""
    cells = {key: [cell.replace("\\", "/").rpartition("/")[::2] for cell in table.cells[key]] for key in keys}
    present = {prefix: set(files) for prefix, files in scope.items()}

    def closest(folder: str) -> list[str]:
        if (exact := here + f"{folder}/".removeprefix("./").lstrip("/")) in scope:
            return [exact]
        ends = {p: map(str.__eq__, p.lower().split("/")[-2::-1], folder.lower().split("/")[::-1]) for p in scope}
        shared = {prefix: sum(itertools.takewhile(bool, same)) for prefix, same in ends.items()}
        most = max(1, *shared.values())
        return [prefix for prefix, count in shared.items() if count == most]

    places = {folder: closest(folder) for folder in {folder for column in cells.values() for folder, _ in column}}
    # Where the images' folder was renamed, it is one that no other path leads to.
    free = [prefix for prefix in scope if not any(prefix in found for found in places.values())]

    def file(folder: str, name: str) -> str:
        found = [prefix + name for prefix in places[folder] or free if name in present[prefix]]
        if len(found) > 1:
            raise LatentpilotError(f"{table.name} names {name}, which could be {some(found)}. Give its folder there.")
        return found[0] if found else ""

    return {key: [file(*cell) for cell in column] for key, column in cells.items()}


def _entries(
    listing: Listing, logs: Iterable[tuple[Table, list[Files]]], folders: Folders, cameras: list[str]
) -> Iterator[Entry]:
    place = f"{listing.root}{os.sep}"

    def listed() -> Iterator[tuple[str, Files]]:
        return ((prefix, each) for prefix, files in folders.items() for each in _by_moment(prefix, files, cameras))

    def in_colour(camera: str) -> bool:
        """One colour image makes the camera's grey ones RGB too."""
        rows = itertools.chain((row for _, rows in logs for row in rows), (each for _, each in listed()))
        kinds = (image_kind(place + row[camera], listing.note) for row in rows if row.get(camera))
        return next((kind for kind in kinds if kind in ("colour", "depth")), None) == "colour"

    def picture(camera: str, file: str) -> Picture:
        return Picture(file, partial(decode_image, place + file, colour.get(camera, False)))

    def cell(table: Table, rows: list[Files], camera: str, row: int) -> Picture:
        file = rows[row][camera]
        return picture(camera, file) if file else Picture(f"the image of {table.name} line {table.lines[row]}", lost)

    colour = {camera: in_colour(camera) for camera in cameras}
    for table, rows in logs:
        yield from table.skipped
        keys = [key for key, cells in table.cells.items() if not any(map(is_image, cells))]
        columns = table.numbers(keys, listing.note)
        order = _time_order(listing, table, rows, columns)
        found = {key: Camera(len(rows), iter([cell(table, rows, key, row) for row in order])) for key in rows[0]}
        entries, folder = moments(table.name, found, {key: c[order] for key, c in columns.items()}, listing.note), ""
        for row, entry in zip(order, entries, strict=True):
            folder = file.rpartition("/")[0] if (file := next(iter(rows[row].values()))) else folder
            yield entry._replace(episode=(entry.episode, folder)) if isinstance(entry, Moment) else entry
    for prefix, found in listed():
        if len(found) == len(cameras):
            yield Moment(prefix, {key: picture(key, found[key]) for key in cameras}, {})
        else:
            yield Skipped(min(found.values()), "Each moment needs an image from each camera.")


def _time_order(listing: Listing, table: Table, rows: list[Files], columns: Columns) -> list[int]:
    """A table that was made from a folder's listing is in no order. Its clock, or its images' numbers, give one."""
    order, names = list(range(len(rows))), [next(iter(row.values())) for row in rows]
    if any(role_of(key) not in (None, "action", "reward") for key in columns):
        # It tells its episodes, so it was written as they went.
        return order
    if numbered := len({re.sub(r"[\d.]+", "", name) for name in names if name}) == 1:
        ranks = {name: rank for rank, name in enumerate(in_order(names))}
        # A row whose image is absent stays behind the row before it.
        places = list(itertools.accumulate(names, lambda before, name: name or before))
        order.sort(key=lambda row: ranks[places[row]])
    clocks = [c for key, c in columns.items() if _CLOCK.fullmatch(plain(key)) and len(np.unique(c)) == len(c)]
    # Where the rows follow their images' numbers, a clock that goes back has only started again.
    if clocks and not (numbered and order == sorted(order)) and len({os.path.dirname(n) for n in names if n}) == 1:
        order = np.argsort(clocks[0]).tolist()
    if order != sorted(order):
        listing.note(f"The rows of {table.name} are put in time order.")
    return order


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


def _read_table(listing: Listing, path: Path) -> Table | None:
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
    return Table(name, whole, without_next(cells, listing.note), skipped)


def _width(row: list[str]) -> int:
    """Without the empty cells at its end."""
    return max(place for place, cell in enumerate(row, 1) if cell)
