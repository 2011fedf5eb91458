"""Writes a sample with the library that defines its format, into an archive beside this file.

    python make.py tubs        # donkeycar 5.3.0
    python make.py lerobot2    # lerobot 0.3.3 and numpy 2.2
    python make.py lerobot3    # lerobot 0.4.4 and numpy 2.2

Those libraries are too heavy for the tests to need. Episodes have 5, 3 and 4 steps, numbered 0 to 11 throughout.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

LENGTHS = (5, 3, 4)


def shade(step):
    """Flat, so that it survives a lossy codec."""
    return np.full((64, 80, 3), (20 * step, 230 - 20 * step, 60), np.uint8)


def stripes(step):
    return ((np.arange(16 * 24 * 3) * (step + 1)) % 251).astype(np.uint8).reshape(16, 24, 3)


def depth(step):
    return (np.arange(16 * 24) * 100 + step).astype(np.uint16).reshape(16, 24)


def tubs(folder):
    from donkeycar.parts import datastore, tub_v2

    inputs = ["cam/depth", "cam/image_array", "user/angle", "user/throttle", "user/mode", "imu/acl"]
    types = ["gray16_array", "image_array", "float", "float", "str", "vector"]
    old = datastore.Tub(str(folder / "tub1"), inputs, types)
    # Version 2 of this release fails on 16-bit images.
    new = tub_v2.Tub(str(folder / "tub2"), inputs[1:], types[1:], max_catalog_len=5)
    for step in range(sum(LENGTHS)):
        record = dict(zip(inputs, [depth(step), shade(step), step / 10, 0.5, "user", [step, -step]], strict=True))
        old.put_record(record)
        new.write_record(record)
    # Version 1 counts from 1.
    old.exclude_index(5)
    old.write_exclude()
    new.delete_records([4])
    new.close()


def lerobot(folder, version):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    axes = ["height", "width", "channels"]
    features = {
        "observation.images.top": {"dtype": "video", "shape": (64, 80, 3), "names": axes},
        "observation.images.side": {"dtype": "video", "shape": (3, 64, 80), "names": ["channels", "height", "width"]},
        "observation.images.wrist": {"dtype": "image", "shape": (16, 24, 3), "names": axes},
        "observation.depth": {"dtype": "uint16", "shape": (16, 24), "names": axes[:2]},
        "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("local/sample", 30, features, root=folder / "sample", video_backend="pyav")
    for end, length in zip(np.cumsum(LENGTHS), LENGTHS, strict=True):
        for step in range(end - length, end):
            numbers = [np.float32(each) for each in ([step, 1, 2], [step, -step], [step / 2])]
            cameras = [shade(step), shade(11 - step).transpose(2, 0, 1), stripes(step), depth(step)]
            frame = dict(zip(features, [*cameras, *numbers, np.array([step == end - 1])], strict=True))
            dataset.add_frame(frame, "reach") if version == 2 else dataset.add_frame(frame | {"task": "reach"})
        dataset.save_episode()
    if version == 3:
        dataset.finalize()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tubs(Path(scratch)) if sys.argv[1] == "tubs" else lerobot(Path(scratch), int(sys.argv[1][-1]))
        shutil.make_archive(str(Path(__file__).with_name(sys.argv[1])), "xztar", scratch)
