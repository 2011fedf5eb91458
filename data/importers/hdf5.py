"""HDF5 files.

robomimic's hold data/demo_N/{obs/KEY, actions, rewards, dones}. ALOHA's are one episode each, with
observations/images/CAMERA, observations/qpos and action.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from ..errors import LatentpilotError
from ..schema import IMAGE
from .arrays import Array, Camera, moments, no_frames, sort_arrays
from .columns import SENSOR, role_of
from .listing import MAX_DEPTH, Listing, in_order
from .recording import Decode, Entry, Notes, Recording, Skipped, some

ENDINGS = (".hdf5", ".h5")
DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError)
_OBSERVATIONS = ("obs", "observations")
_RENDER = "Render them first, with robomimic's dataset_states_to_obs.py --camera_names."


def read_hdf5(listing: Listing) -> Recording | None:
    if not (paths := listing.ending_in(ENDINGS)):
        return None
    lengths = list(map(_length, paths))
    read = partial(_file, note=listing.note, longest=max(lengths))
    return Recording(sum(lengths), (entry for path in paths for entry in entries(listing, path, read)), paths)


def _length(path: Path) -> int:
    with suppress(*DAMAGE), h5py.File(path, "r", locking=False) as file:
        contents: Any = file
        if isinstance(file.get("data"), h5py.Group):
            return int(contents["data"].attrs.get("total", 0))
        return max((len(contents[key]) for key in file if role_of(str(key)) == "action"), default=0)
    return 0


def entries(listing: Listing, path: Path, read: Callable[[Any, str], Iterator[Entry]]) -> Iterator[Entry]:
    name = listing.name(path)
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield from read(file, name)
    except DAMAGE as error:
        yield Skipped(name, f"It is damaged, or is not HDF5 ({error}). Copy it again.")


def _file(file: Any, name: str, note: Notes, longest: int) -> Iterator[Entry]:
    if isinstance(file.get("data"), h5py.Group) and any(key.startswith("demo") for key in file["data"]):
        yield from episodes(file["data"], name, "demo", note, _RENDER)
    elif any(key in _OBSERVATIONS or role_of(key) for key in file):
        # The images say themselves where they end.
        arrays = _arrays(file, [key for key in file if not key.endswith("compress_len")])
        named = {key.replace(f"{SENSOR}images/", SENSOR): array for key, array in arrays.items()}
        cameras, others = sort_arrays(name, named, note)
        for key, camera in cameras.items():
            if len(getattr(arrays.get(f"{SENSOR}images/{key}"), "shape", "raw")) < 3:
                note("ALOHA compresses RGB frames as if they were OpenCV's BGR, so red and blue are swapped back.")
                swapped = (each._replace(decode=partial(_swapped, each.decode)) for each in camera.pictures)
                cameras[key] = Camera(camera.length, swapped)
        yield from moments(name, cameras, others, note, longest=longest)
    else:
        layouts = "no data/demo_N groups as robomimic's files do, nor observations as ALOHA's do"
        yield Skipped(name, f"It has {layouts}. For Minari, give the dataset's folder.")


def _swapped(decode: Decode) -> NDArray[Any] | None:
    return None if (frame := decode()) is None else frame[..., ::-1]


def episodes(groups: Any, name: str, prefix: str, note: Notes, advice: str) -> Iterator[Entry]:
    """Read the groups whose names have this prefix, by number. `advice` is for one that has no images."""
    if others := [key for key in groups if not key.startswith(prefix)]:
        note(f"Left out of {name}, as not named {prefix}: {some(others)}.")
    for key in in_order(key for key in groups if key.startswith(prefix)):
        try:
            yield from _episode(groups[key], f"{name} {key}", note, advice)
        except DAMAGE:
            yield Skipped(f"{name} {key}")


def _episode(group: Any, name: str, note: Notes, advice: str) -> Iterator[Entry]:
    arrays = _arrays(group, kept_of(list(group), note))
    cameras, others = sort_arrays(name, arrays, note)
    if "num_samples" in group.attrs and (rows := len(others.get("actions", ()))) not in (0, group.attrs["num_samples"]):
        raise LatentpilotError(
            f"{name} has {rows:,} actions, but num_samples {group.attrs['num_samples']}. Correct it."
        )
    return moments(name, cameras, others, note, 0) if cameras else iter([no_frames(name, advice)])


def kept_of(keys: list[str], note: Notes) -> list[str]:
    """Of an episode's parts, the observations and those with a role. The rest repeat them, or are a simulator's."""
    kept = [key for key in keys if key in _OBSERVATIONS or role_of(key)]
    if others := [key for key in keys if key not in kept]:
        note(f"Left out of each episode: {', '.join(others)}.")
    # Beside Minari's terminations, its truncations say nothing more.
    return [key for key in kept if key != "truncations" or "terminations" not in kept]


def _arrays(group: Any, keys: list[str]) -> dict[str, Array]:
    return dict(leaf for key in keys for leaf in _leaves(group[key], key))


def flat_key(path: str) -> str:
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
    elif item.shape is not None:
        yield flat_key(path), item
