"""Minari datasets, stored as HDF5, Arrow or Parquet.

The minari package is not used to read them: it makes the env that a dataset names if the spaces are missing, which
runs code, and it decodes a whole episode at once, so one damaged frame loses the rest.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from numpy.typing import NDArray

from ..errors import import_extra
from . import hdf5
from .arrays import from_arrow, is_numeric, moments, no_frames, sort_arrays
from .listing import Listing, in_order, parse_json, parsing
from .recording import Entry, Recording, Skipped

_MAIN = "main_data.hdf5"
_ADVICE = "Record the env with image observations."


class _Metadata(msgspec.Struct):
    total_steps: int = 0
    total_episodes: int = 0
    data_format: Literal["hdf5", "arrow", "parquet"] = "hdf5"
    observation_space: str = "{}"


def read_minari(listing: Listing) -> Recording | None:
    found = {
        folder: listing.json(folder / "metadata.json", _Metadata) if "metadata.json" in files else _Metadata()
        for folder, files in listing.folders.items()
        if _MAIN in files or ("metadata.json" in files and _parts(listing, folder / "0"))
    }
    if not found:
        return None
    entries = (entry for folder, metadata in found.items() for entry in _entries(listing, folder, metadata))
    return Recording(sum(each.total_steps + each.total_episodes for each in found.values()), entries, list(found))


def _parts(listing: Listing, episode: Path) -> list[Path]:
    return [episode / file for file in listing.folders.get(episode, []) if file.startswith("part-")]


def _entries(listing: Listing, folder: Path, metadata: _Metadata) -> Iterator[Entry]:
    def count(found: int) -> None:
        if (missing := metadata.total_episodes - found) > 0:
            listing.note(f"{missing:,} of the episodes that {listing.prefix(folder)}metadata.json counts are absent.")

    def read(file: Any, name: str) -> Iterator[Entry]:
        count(len(file))
        return hdf5.episodes(file, name, "episode_", listing.note, _ADVICE) if len(file) else iter([no_frames(name)])

    if _MAIN in listing.folders[folder]:
        yield from hdf5.entries(listing, folder / _MAIN, read)
        return
    arrow: Any = import_extra("pyarrow", "arrow", "Reading a Minari dataset that is stored as Arrow")
    datasets: Any = import_extra("pyarrow.dataset", "arrow", "Reading a Minari dataset that is stored as Arrow")
    with parsing(f"observation_space in {listing.prefix(folder)}metadata.json", "JSON"):
        spaces = {"observations": parse_json(metadata.observation_space)}
    count(len(episodes := [path for path in listing.folders if path.parent == folder and path.name.isdecimal()]))
    for episode in episodes:
        name, parts = listing.name(episode), [str(part.absolute()) for part in _parts(listing, episode)]
        try:
            table = datasets.dataset(parts, format=metadata.data_format).to_table(use_threads=False)
            arrays = {}
            for key in hdf5.kept_of(table.column_names, listing.note):
                # The other columns are padded by one row, to be as long as the observations.
                values = table[key].combine_chunks()[: None if key in spaces else -1]
                arrays |= dict(_leaves(values, spaces.get(key, {}), key))
            cameras, others = sort_arrays(name, arrays, listing.note)
            yield from moments(name, cameras, others, listing.note, 0) if cameras else [no_frames(name, _ADVICE)]
        except (arrow.ArrowException, *hdf5.DAMAGE):
            yield Skipped(name)


def _leaves(values: Any, space: dict[str, Any], path: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each part by its flat key, in the shape that its space declares."""
    if not hasattr(values, "field"):
        array = from_arrow(values)
        shape = space.get("shape") if is_numeric(array.dtype) else None
        yield hdf5.flat_key(path), array.reshape(len(array), *shape) if shape else array
        return
    subspaces = space.get("subspaces", {})
    if isinstance(subspaces, list):
        subspaces = {str(index): part for index, part in enumerate(subspaces)}
    for key in in_order(field.name for field in values.type):
        yield from _leaves(values.field(key), subspaces.get(key, {}), f"{path}/{key}")
