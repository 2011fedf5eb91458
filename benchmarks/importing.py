"""Import against decoding alone, its memory at two lengths, and random batches against a folder of JPEGs.

Decoding alone is Pillow's `Image.open` for the tub, and PyAV on one thread for video.
The frames are the real tub's, linked over and over. Each 10,000 take 0.6 GB in the temporary folder.
"""

import argparse
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from latentpilot.data import Dataset, import_frames
from latentpilot.data.system.resources import keep_freed_memory

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, default=os.environ.get("LATENTPILOT_DATA", "../shared/data"))
parser.add_argument("--frames", type=int, nargs="+", default=[25_000, 100_000])
parser.add_argument("--video-frames", type=int, default=1000)
args = parser.parse_args()
archive = args.data / "donkey-tub.tar.gz"
if not archive.is_file():
    raise SystemExit(f"Skipped: {archive} is absent. Name its folder with --data.")


def decode(path):
    with Image.open(path) as image:
        return np.asarray(image)


def lengthen(tub, folder, count):
    (folder / "images").mkdir(parents=True)
    records = map(json.loads, (tub / "catalog_0.catalog").read_text().splitlines())
    with (folder / "catalog_0.catalog").open("w") as catalog:
        for index, record in zip(range(count), itertools.cycle(records)):
            os.link(f"{tub}/images/{record['cam/image_array']}", f"{folder}/images/{index}.jpg")
            print(json.dumps(record | {"_index": index, "cam/image_array": f"{index}.jpg"}), file=catalog)
    *head, last = (tub / "manifest.json").read_text().splitlines()
    (folder / "manifest.json").write_text("\n".join([*head, json.dumps(json.loads(last) | {"current_index": count})]))
    return [f"{folder}/images/{index}.jpg" for index in range(count)]


def timed(work, items):
    """Seconds per item."""
    start = time.perf_counter()
    for item in items:
        work(item)
    return (time.perf_counter() - start) / len(items)


def run_import(source, out):
    """The whole command's wall and CPU seconds, and the peak memory of all its processes together."""
    before, start, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter(), 0
    command = [sys.executable, "-m", "latentpilot.cli", "import", source, "--out", out]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        try:
            code = process.wait(0.25)
            break
        except psutil.TimeoutExpired:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
            except psutil.NoSuchProcess:
                continue
    assert code == 0, f"{command} failed"
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak


def film(path, frames):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, options={"preset": "veryfast"})
        stream.width, stream.height = 640, 480
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(decode(frame))))
        file.mux(stream.encode())


def play(path):
    with av.open(path) as file:
        file.streams.video[0].thread_count = 1
        for frame in file.decode(video=0):
            frame.to_ndarray(format="rgb24", threads=1)


# The import does this for itself, and it speeds decoding alone too.
keep_freed_memory()
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    for count in args.frames:
        paths = lengthen(folder / "tub", folder / str(count), count)
        alone = timed(decode, paths[:5000])
        shutil.rmtree(folder / "dataset", ignore_errors=True)
        wall, cpu, peak = run_import(folder / str(count), folder / "dataset")
        print(
            f"{count:,} frames: decoding alone {1 / alone:,.0f}/s; import {count / wall:,.0f}/s, "
            f"{alone * count / wall:.0%} of it, with {cpu / count / alone:.2f} times the CPU; peak {peak / 1e6:.0f} MB",
            flush=True,
        )
    dataset = Dataset(folder / "dataset")
    assert len(dataset) == count and np.array_equal(dataset.frames([count - 1])[0], decode(paths[-1]))
    batches = np.random.default_rng(0).integers(count, size=(100, 64))
    # The JPEGs are links to a thousand files and so always in the page cache. The dataset may not be at first.
    first, ours = timed(dataset.frames, batches), timed(dataset.frames, batches)
    jpegs = timed(lambda batch: np.stack([decode(paths[index]) for index in batch]), batches)
    print(
        f"batches of 64, both cached: {ours * 1e3:.1f} ms, from JPEGs {jpegs * 1e3:.1f} ms: "
        f"{jpegs / ours:.1f} times as fast; at first reading {first * 1e3:.1f} ms"
    )
    film(video := folder / "lap.mp4", paths[: args.video_frames])
    alone, ours = timed(play, [video]), timed(lambda path: import_frames(path, folder / "filmed"), [video])
    print(f"640x480 H.264: decoding alone {alone:.2f} s; import_frames {ours:.2f} s, {alone / ours:.0%} of its speed")
