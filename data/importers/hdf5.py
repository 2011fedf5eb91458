"""Episodes as trees of arrays, which are mostly in HDF5 files.

robomimic's hold data/demo_N/{obs/KEY, actions, rewards, dones}. ALOHA's are one episode each, with
observations/images/CAMERA, observations/qpos and action. Minari's hold episode_N, and may be Arrow or Parquet instead.

The minari package is not used: it makes the env that a dataset names if the spaces are missing, which runs code, and it
decodes a whole episode at once, so one damaged frame loses the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import h5py
import msgspec

from ..errors import LatentpilotError, import_extra
from ..schema import IMAGE
from .arrays import SENSOR, Array, Camera, from_arrow, is_numeric, moments, role_of, sort_arrays
from .recording import MAX_DEPTH, Entry, Listing, Notes, Recording, Skipped, in_order, parse_json, parsing, some

ENDINGS = (".hdf5", ".h5")
_DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError)
_OBSERVATIONS = ("obs", "observations")
_ALOHA_CAMERA = f"{SENSOR}images/"
_MINARI_FILE = "main_data.hdf5"
_RENDER = "Render them first, with robomimic's dataset_states_to_obs.py --camera_names."
_RECORD = "Record the env with image observations."


class _Metadata(msgspec.Struct):
    total_steps: int = 0
    total_episodes: int = 0
    data_format: Literal["hdf5", "arrow", "parquet"] = "hdf5"
    observation_space: str = "{}"


def read_hdf5(listing: Listing) -> Recording:
    paths = listing.ending_in(ENDINGS)
    lengths = list(map(_length, paths))
    read = partial(_loose_file, note=listing.note, longest=max(lengths))
    return Recording(sum(lengths), (entry for path in paths for entry in _opened(listing, path, read)), paths)


def read_minari(listing: Listing) -> Recording | None:
    found = {
        folder: listing.json(folder / "metadata.json", _Metadata) if "metadata.json" in files else _Metadata()
        for folder, files in listing.folders.items()
        if _MINARI_FILE in files or ("metadata.json" in files and _parts(listing, folder / "0"))
    }
    if not found:
        return None
    entries = (entry for folder, metadata in found.items() for entry in _minari(listing, folder, metadata))
    return Recording(sum(each.total_steps + each.total_episodes for each in found.values()), entries, list(found))


def _length(path: Path) -> int:
    with suppress(*_DAMAGE), h5py.File(path, "r", locking=False) as file:
        contents: Any = file
        if isinstance(file.get("data"), h5py.Group):
            return int(contents["data"].attrs.get("total", 0))
        return max((len(contents[key]) for key in file if role_of(str(key)) == "action"), default=0)
    return 0


def _opened(listing: Listing, path: Path, read: Callable[[Any, str], Iterator[Entry]]) -> Iterator[Entry]:
    name = listing.name(path)
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield from read(file, name)
    except _DAMAGE as error:
        yield Skipped(name, f"It is damaged, or is not HDF5 ({error}). Copy it again.")


def _loose_file(file: Any, name: str, note: Notes, longest: int) -> Iterator[Entry]:
    if isinstance(file.get("data"), h5py.Group) and any(key.startswith("demo") for key in file["data"]):
        yield from _episodes(file["data"], name, "demo", note, _RENDER)
    elif any(key in _OBSERVATIONS or role_of(key) for key in file):
        # The images say themselves where they end.
        arrays = _arrays(file, [key for key in file if not key.endswith("compress_len")])
        named = {key.replace(_ALOHA_CAMERA, SENSOR): array for key, array in arrays.items()}
        cameras, others = sort_arrays(name, named, note)
        for key, (length, pictures) in cameras.items():
            if _ALOHA_CAMERA + key in arrays and arrays[_ALOHA_CAMERA + key].ndim < 3:
                note("ALOHA compresses RGB frames as if they were OpenCV's BGR, so red and blue are swapped back.")
                cameras[key] = Camera(length, (each.changed(lambda frame: frame[..., ::-1]) for each in pictures))
        yield from moments(name, cameras, others, note, longest=longest)
    else:
        layouts = "no data/demo_N groups as robomimic's files do, nor observations as ALOHA's do"
        yield Skipped(name, f"It has {layouts}. For Minari, give the dataset's folder.")


def _episodes(groups: Any, name: str, prefix: str, note: Notes, advice: str) -> Iterator[Entry]:
    """Read the groups whose names have this prefix, by number. `advice` is for one that has no images."""
    if others := [key for key in groups if not key.startswith(prefix)]:
        note(f"Left out of {name}, as not named {prefix}: {some(others)}.")
    for key in in_order(key for key in groups if key.startswith(prefix)):
        label = f"{name} {key}"
        try:
            arrays = _arrays(group := groups[key], _kept(list(group), note))
            if (rows := len(arrays.get("actions", ()))) and (claimed := group.attrs.get("num_samples", rows)) != rows:
                raise LatentpilotError(f"{label} has {rows:,} actions, but num_samples {claimed}. Correct it.")
            yield from moments(label, *sort_arrays(label, arrays, note), note, episodes=0, advice=advice)
        except _DAMAGE:
            yield Skipped(label)


def _minari(listing: Listing, folder: Path, metadata: _Metadata) -> Iterator[Entry]:
    note, index = listing.note, f"{listing.prefix(folder)}metadata.json"

    def count(found: int) -> None:
        if (missing := metadata.total_episodes - found) > 0:
            note(f"{missing:,} of the episodes that {index} counts are absent.")

    def read(file: Any, name: str) -> Iterator[Entry]:
        count(len(file))
        return _episodes(file, name, "episode_", note, _RECORD) if len(file) else iter([Skipped(name, _RECORD)])

    if _MINARI_FILE in listing.folders[folder]:
        yield from _opened(listing, folder / _MINARI_FILE, read)
        return
    arrow: Any = import_extra("pyarrow", "arrow", "Reading a Minari dataset that is stored as Arrow")
    datasets: Any = import_extra("pyarrow.dataset", "arrow", "Reading a Minari dataset that is stored as Arrow")
    with parsing(f"observation_space in {index}", "JSON"):
        spaces = {"observations": parse_json(metadata.observation_space)}
    episodes = [path for path in listing.folders if path.parent == folder and path.name.isdecimal()]
    count(len(episodes))
    for episode in episodes:
        name, arrays = listing.name(episode), {}
        try:
            table = datasets.dataset(_parts(listing, episode), format=metadata.data_format).to_table(use_threads=False)
            for key in _kept(table.column_names, note):
                # The other columns are padded by one row, to be as long as the observations.
                values = table[key].combine_chunks()[: None if key in spaces else -1]
                arrays |= dict(_arrow_leaves(values, spaces.get(key, {}), key))
            yield from moments(name, *sort_arrays(name, arrays, note), note, episodes=0, advice=_RECORD)
        except (arrow.ArrowException, *_DAMAGE):
            yield Skipped(name)


def _parts(listing: Listing, episode: Path) -> list[str]:
    return [str(episode.absolute() / file) for file in listing.folders.get(episode, []) if file.startswith("part-")]


def _kept(keys: list[str], note: Notes) -> list[str]:
    """Of an episode's parts, the observations and those with a role. The rest repeat them, or are a simulator's."""
    kept = [key for key in keys if key in _OBSERVATIONS or role_of(key)]
    if others := [key for key in keys if key not in kept]:
        note(f"Left out of each episode: {', '.join(others)}.")
    # Beside Minari's terminations, its truncations say nothing more.
    return [key for key in kept if key != "truncations" or "terminations" not in kept]


def _arrays(group: Any, keys: list[str]) -> dict[str, Array]:
    return dict(leaf for key in keys for leaf in _leaves(group[key], key))


def _flat_key(path: str) -> str:
    """What an array at this path within an episode is called."""
    top, _, rest = path.partition("/")
    return SENSOR + (rest or IMAGE) if top in _OBSERVATIONS else path


def _leaves(item: Any, path: str) -> Iterator[tuple[str, Array]]:
    if path.count("/") > MAX_DEPTH:
        raise LatentpilotError(f"its groups nest more than {MAX_DEPTH} deep at {item.name}. Flatten them.")
    if isinstance(item, h5py.Group):
        for key in in_order(map(str, item)):
            # Minari stores a tuple as _index_0, _index_1 and so on.
            yield from _leaves(item[key], f"{path}/{key.removeprefix('_index_')}")
    elif isinstance(item, h5py.Dataset) and item.shape is not None:
        yield _flat_key(path), item


def _arrow_leaves(values: Any, space: dict[str, Any], path: str) -> Iterator[tuple[str, Array]]:
    """Each part by its flat key, in the shape that its space declares."""
    if not hasattr(values, "field"):
        array = from_arrow(values)
        shape = space.get("shape") if is_numeric(array.dtype) else None
        yield _flat_key(path), array.reshape(len(array), *shape) if shape else array
        return
    subspaces = space.get("subspaces", {})
    if isinstance(subspaces, list):
        subspaces = {str(index): part for index, part in enumerate(subspaces)}
    for key in in_order(field.name for field in values.type):
        yield from _arrow_leaves(values.field(key), subspaces.get(key, {}), f"{path}/{key}")
