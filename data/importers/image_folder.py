"""Folders of image files. Each folder is an episode, and NAME.CAMERA.png files side by side are cameras."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..schema import IMAGE
from .listing import Listing, has_ending
from .pixels import ENDINGS, decode_image, image_kind
from .recording import Moment, Picture, Recording, Skipped

_LABELLED = re.compile(r"(.+)\.([^\W\d][\w-]*)")

Episodes = dict[Path, list[str]]


def read_image_folder(listing: Listing) -> Recording | None:
    episodes = {
        folder: images
        for folder, files in listing.folders.items()
        if (images := [file for file in files if has_ending(file, ENDINGS)])
    }
    if not episodes:
        return None
    cameras = _cameras(episodes)
    length = sum(map(len, episodes.values())) // len(cameras)
    return Recording(length, _entries(listing, episodes, cameras), portable=True)


def _split(file: str) -> tuple[str, str]:
    """A file's moment and camera: "7.depth.png" gives ("7", "depth"), and "7.25.png" gives ("7.25", IMAGE)."""
    stem = file.rpartition(".")[0]
    return (match[1], match[2]) if (match := _LABELLED.fullmatch(stem)) else (stem, IMAGE)


def _cameras(episodes: Episodes) -> list[str]:
    """A label is a camera if most moments have it, so that other dots in names are not mistaken for one."""
    if not any(file.count(".") > 1 for files in episodes.values() for file in files):
        return [IMAGE]
    labels = Counter(label for files in episodes.values() for _, label in set(map(_split, files)))
    moments = sum(len({_split(file)[0] for file in files}) for files in episodes.values())
    cameras = [label for label, count in labels.items() if 2 * count > moments]
    return cameras if len(cameras) > 1 else [IMAGE]


def _by_moment(files: list[str], cameras: list[str]) -> Iterator[dict[str, str]]:
    """Each moment's files by camera. A file that has no place among the cameras comes alone."""
    if len(cameras) == 1:
        yield from ({IMAGE: file} for file in files)
        return
    moments: dict[str, dict[str, str]] = {}
    for file in files:
        moment, label = _split(file)
        if label not in cameras or moments.setdefault(moment, {}).setdefault(label, file) != file:
            yield {label: file}
    yield from moments.values()


def _in_colour(episodes: Episodes, cameras: list[str], camera: str) -> bool:
    """One colour image makes the camera's grey ones RGB too."""
    kinds = (
        image_kind(folder / file)
        for folder, files in episodes.items()
        for file in files
        if len(cameras) == 1 or _split(file)[1] == camera
    )
    return next((kind for kind in kinds if kind in ("colour", "depth")), None) == "colour"


def _entries(listing: Listing, episodes: Episodes, cameras: list[str]) -> Iterator[Moment | Skipped]:
    colour = {camera: _in_colour(episodes, cameras, camera) for camera in cameras}
    for folder, files in episodes.items():
        prefix, place = listing.prefix(folder), f"{folder}{os.sep}"
        for found in _by_moment(files, cameras):
            if len(found) == len(cameras):
                pictures = {
                    key: Picture(prefix + found[key], partial(decode_image, place + found[key], colour[key]))
                    for key in cameras
                }
                yield Moment(place, pictures, {})
            else:
                yield Skipped(prefix + min(found.values()))
