"""Minari datasets, stored as HDF5, Arrow or Parquet.

The minari package is not used to read them: it makes the env that a dataset names if the spaces are missing, which
runs code, and it decodes a whole episode at once, so one damaged frame loses the rest.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from ..errors import LatentpilotError, import_extra
from ..schema import IMAGE
from . import hdf5
from .arrays import Camera, frame_layout, held, joined, moments, no_frames
from .listing import Listing
from .pixels import decode_image
from .recording import Entry, Recording, Skipped
from .tables import as_array
from .text import UNREADABLE, parse_json, read_json

_MAIN = "main_data.hdf5"
_COLUMNS = {"rewards": "reward", "terminations": "terminal"}
_ADVICE = "Record the env with image observations."


class _Metadata(msgspec.Struct):
    total_steps: int = 0
    total_episodes: int = 0
    data_format: Literal["hdf5", "arrow", "parquet"] = "hdf5"
    observation_space: str = "{}"


def read_minari(listing: Listing) -> Recording | None:
    found = [(folder, _metadata(listing, folder)) for folder in listing.folders if _is_storage(listing, folder)]
    if not found:
        return None
    entries = (entry for folder, metadata in found for entry in _entries(listing, folder, metadata))
    return Recording(sum(metadata.total_steps + metadata.total_episodes for _, metadata in found), entries)


def _is_storage(listing: Listing, folder: Path) -> bool:
    files = listing.folders[folder]
    return _MAIN in files or ("metadata.json" in files and bool(_parts(listing, folder / "0")))


def _parts(listing: Listing, episode: Path) -> list[Path]:
    return [episode / file for file in listing.folders.get(episode, []) if file.startswith("part-")]


def _metadata(listing: Listing, folder: Path) -> _Metadata:
    if "metadata.json" not in listing.folders[folder]:
        return _Metadata()
    return read_json(folder / "metadata.json", _Metadata, listing.name(folder / "metadata.json"))


def _entries(listing: Listing, folder: Path, metadata: _Metadata) -> Iterator[Entry]:
    if _MAIN in listing.folders[folder]:
        yield from hdf5.episodes(folder / _MAIN, listing.name(folder / _MAIN), "/", "episode_", _hdf5_episode)
        return
    arrow: Any = import_extra("pyarrow", "arrow", "Reading a Minari dataset that is stored as Arrow")
    datasets: Any = import_extra("pyarrow.dataset", "arrow", "Reading a Minari dataset that is stored as Arrow")
    try:
        space = parse_json(metadata.observation_space)
    except UNREADABLE as error:
        raise LatentpilotError(f"{listing.prefix(folder)}metadata.json has a damaged observation_space.") from error
    for episode in (path for path in listing.folders if path.parent == folder and path.name.isdecimal()):
        name, parts = listing.name(episode), [str(part.absolute()) for part in _parts(listing, episode)]
        try:
            table = datasets.dataset(parts, format=metadata.data_format).to_table(use_threads=False)
            yield from _arrow_episode(table, space, name)
        except (arrow.ArrowException, *hdf5.DAMAGE):
            yield Skipped(name)


def _hdf5_episode(episode: h5py.Group, name: str) -> Iterator[Entry]:
    cameras, columns = hdf5.observations(episode["observations"], IMAGE, name)
    if not cameras:
        raise no_frames(name, _ADVICE)
    actions = {k: hdf5.column(v, name) for k, v in hdf5.leaves(episode["actions"], "action").items() if v.dtype != "O"}
    columns |= {role: hdf5.column(episode[key], name) for key, role in _COLUMNS.items()}
    return moments(name, cameras, columns | ({"action": joined(actions)} if actions else {}))


def _arrow_episode(table: Any, space: dict[str, Any], name: str) -> Iterator[Entry]:
    cameras: dict[str, Camera] = {}
    columns: dict[str, NDArray[Any]] = {}
    for key, values, part in _leaves(table["observations"].combine_chunks(), space):
        if values.type == "binary":
            frames = (partial(decode_image, value.as_py() or b"") for value in values)
            cameras[key] = Camera(len(values), "HWC", frames)
        elif (array := as_array(values)) is not None:
            array = array.reshape(len(array), *part.get("shape", array.shape[1:]))
            if layout := frame_layout(f"{name} {key}", array.shape, array.dtype):
                cameras[key] = Camera(len(array), layout, map(held, array))
            else:
                columns[f"sensors/{key}"] = array
    if not cameras:
        raise no_frames(name, _ADVICE)
    # These columns are padded by one row, to be as long as the observations.
    parts = {key: as_array(values[:-1]) for key, values, _ in _leaves(table["actions"].combine_chunks(), {})}
    if actions := {key: array for key, array in sorted(parts.items()) if array is not None}:
        columns["action"] = joined(actions)
    columns |= {role: np.asarray(table[key])[:-1] for key, role in _COLUMNS.items()}
    return moments(name, cameras, columns)


def _leaves(values: Any, space: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each part's flat key, values and space."""
    if not hasattr(values, "field"):
        yield prefix or IMAGE, values, space
        return
    subspaces = space.get("subspaces", {})
    if isinstance(subspaces, list):
        subspaces = {str(index): part for index, part in enumerate(subspaces)}
    for field in values.type:
        yield from _leaves(
            values.field(field.name), subspaces.get(field.name, {}), f"{prefix}/{field.name}".lstrip("/")
        )
