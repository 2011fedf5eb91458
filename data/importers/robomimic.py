"""robomimic's HDF5 files: data/demo_N/{obs/KEY, actions, rewards, dones}."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from ..errors import LatentpilotError
from ..schema import IMAGE
from . import hdf5
from .arrays import moments, no_frames
from .listing import Listing
from .recording import Entry, Recording

ENDINGS = (".hdf5", ".h5")
_COLUMNS = {"actions": "action", "rewards": "reward", "dones": "terminal"}


def read_robomimic(listing: Listing) -> Recording | None:
    if not (files := {listing.name(path): path for path in listing.ending_in(ENDINGS)}):
        return None
    entries = (entry for name, path in files.items() for entry in hdf5.episodes(path, name, "data", "demo", _demo))
    return Recording(sum(_length(path, name) for name, path in files.items()), entries)


def _length(path: Path, name: str) -> int:
    with hdf5.opened(path, name) as file:
        demos: Any = file.get("data")
        if not isinstance(demos, h5py.Group) or not any(str(key).startswith("demo") for key in demos):
            raise LatentpilotError(
                f"{name} is HDF5, but has no data/demo_N groups as robomimic's files do. "
                "For Minari, give the dataset's folder."
            )
        total: Any = demos.attrs.get("total", 0)
        return int(total)


def _demo(demo: h5py.Group, name: str) -> Iterator[Entry]:
    cameras, columns = hdf5.observations(demo["obs"], IMAGE, name) if "obs" in demo else ({}, {})
    if not cameras:
        raise no_frames(name, "Render them first, with robomimic's dataset_states_to_obs.py --camera_names.")
    columns |= {role: hdf5.column(demo[key], name) for key, role in _COLUMNS.items() if key in demo}
    return moments(name, cameras, columns)
