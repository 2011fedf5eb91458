import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentpilot.data import Dataset, DatasetWriter, LatentpilotError
from latentpilot.data.dataset.shard import DATASET_FILES
from latentpilot.data.spec import infer_spec
from latentpilot.data.system.folders import OutputFolder


def write(folder, count=6, shape=(16, 20, 3)):
    frames = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    with DatasetWriter(folder, {"image": infer_spec(shape, "uint8")}) as writer:
        for frame in frames:
            writer.add(0, {"image": frame})
    return frames


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=25),
    st.sampled_from(["uint8", "uint16", "float32", "float64"]),
    st.sampled_from([2, 256]),
)
def test_interleaved_episodes_round_trip_across_shards(tmp_path_factory, rows, dtype, levels):
    folder, rng = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    frames = rng.integers(0, levels, (len(rows), 16, 20, 2)).astype(dtype)
    with DatasetWriter(folder, {"a/b": infer_spec((16, 20, 2), dtype)}) as writer:
        for index, (episode, flush) in enumerate(rows):
            writer.add(episode, {"a/b": frames[index]}, {"reward": index})
            if flush:
                writer.flush()
    dataset, episodes = Dataset(folder), np.array([episode for episode, _ in rows])
    order = np.argsort(episodes, kind="stable")
    picks = rng.integers(-len(rows), len(rows), 7)
    assert dataset.frames(picks).dtype == dtype
    assert np.array_equal(dataset.frames(picks), frames[order][picks])
    assert dataset.column("reward").tolist() == order.tolist()
    assert dataset.episode.tolist() == np.unique(episodes[order], return_inverse=True)[1].tolist()


def test_plain_h5py_reads_a_shard(tmp_path):
    frames = write(tmp_path)
    with h5py.File(next(tmp_path.glob("*.h5"))) as file:
        assert np.array_equal(file["frames/image"][()], frames)


def test_a_float_range_is_measured_without_missing_readings(tmp_path):
    with DatasetWriter(tmp_path, {"depth": infer_spec((16, 16), "float32")}) as writer:
        for value in (0.986, 1.0):
            frame = np.full((16, 16), value, np.float32)
            frame[0, :2] = np.nan, np.inf
            writer.add(0, {"depth": frame})
            writer.flush()
    spec = Dataset(tmp_path).cameras["depth"]
    assert (spec.low, spec.high) == (pytest.approx((0.986,)), (1.0,))


def test_two_writers_share_a_folder_and_an_open_shard_is_invisible(tmp_path):
    write(tmp_path)
    with DatasetWriter(tmp_path, Dataset(tmp_path).cameras) as writer:
        writer.add(0, {"image": np.zeros((16, 20, 3), np.uint8)})
        assert len(Dataset(tmp_path)) == 6
    assert Dataset(tmp_path, tmp_path).episode.tolist() == [0] * 6 + [1]


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_damage_names_the_shard(tmp_path, damage):
    write(tmp_path)
    shard = next(tmp_path.glob("*.h5"))
    with h5py.File(shard) as file:
        inside_a_frame = file["frames/image"].id.get_chunk_info(2).byte_offset + 100
    content = bytearray(shard.read_bytes())
    content[inside_a_frame] ^= 0xFF
    shard.write_bytes({"empty": b"", "truncated": content[:3000], "flipped": content}[damage])
    with pytest.raises(LatentpilotError, match=f"{shard.name} is damaged"):
        Dataset(tmp_path).frames(slice(None))


def test_a_newer_format_is_refused(tmp_path):
    write(tmp_path)
    with h5py.File(next(tmp_path.glob("*.h5")), "r+") as file:
        file.attrs["latentpilot"] = json.dumps({"kind": "dataset", "version": 99})
    with pytest.raises(LatentpilotError, match="Upgrade latentpilot"):
        Dataset(tmp_path)


def test_other_cameras_do_not_mix(tmp_path):
    write(tmp_path / "a")
    write(tmp_path / "b", shape=(20, 20, 3))
    with pytest.raises(LatentpilotError, match=r"20x20 RGB.*16x20 RGB"):
        Dataset(tmp_path / "a", tmp_path / "b")


def test_force_replaces_only_our_files_and_only_on_success(tmp_path):
    folder = tmp_path / "frames"
    write(folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ZeroDivisionError), OutputFolder(folder, DATASET_FILES, force=True) as output:
        write(output.path, 2)
        raise ZeroDivisionError
    assert len(Dataset(folder)) == 6
    with OutputFolder(folder, DATASET_FILES, force=True) as output:
        write(output.path, 3)
    assert len(Dataset(folder)) == 3
    assert (folder / "notes.txt").read_text() == "mine"
    with pytest.raises(LatentpilotError, match="holds other files"):
        OutputFolder(tmp_path, DATASET_FILES, force=True)


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60)


def test_the_first_format_still_opens(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("samples") / "dataset1.tar.xz", tmp_path, filter="data")
    dataset = Dataset(tmp_path)
    assert (dataset.episode.tolist(), dataset.column("reward").tolist()) == ([0, 0, 1], [0, 1, 2])
    assert np.array_equal(dataset.frames([0, 1, 2], "depth").ravel(), np.arange(3 * 16 * 20))
    assert dataset.frames([2], "image").tolist() == np.full((1, 16, 20, 3), 2).tolist()


def test_noisy_frames_are_stored_and_flat_ones_compressed(tmp_path):
    # Long enough for several of deflate's blocks.
    noisy = np.random.default_rng(0).integers(0, 256, (3, 255, 257, 3), np.uint8)
    with DatasetWriter(tmp_path, dict.fromkeys(["noisy", "flat"], infer_spec(noisy.shape[1:], "uint8"))) as writer:
        for frame in noisy:
            writer.add(0, {"noisy": frame, "flat": frame * 0})
    assert np.array_equal(Dataset(tmp_path).frames(slice(None), "noisy"), noisy)
    with h5py.File(next(tmp_path.glob("*.h5"))) as file:
        assert np.array_equal(file["frames/noisy"][()], noisy)
        assert file["frames/flat"].id.get_storage_size() < noisy.nbytes / 50


FILL_THE_DISK = """
import resource, sys
import numpy as np
from latentpilot.data import DatasetWriter, LatentpilotError
from latentpilot.data.spec import infer_spec

frames = np.random.default_rng(0).integers(0, 256, (12, 16, 20, 3), np.uint8)
for room in range(0, 40_000, 800):
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    try:
        with DatasetWriter(f"{sys.argv[1]}/{room}", {"image": infer_spec((16, 20, 3), "uint8")}) as writer:
            writer.add(0, {"image": frames[0]})
            writer.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
            for frame in frames[1:]:
                writer.add(0, {"image": frame}, {"reward": 1.0})
        print(room, "fits")
    except LatentpilotError as error:
        print(room, error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_disk_that_fills_at_any_byte_gives_one_error_and_keeps_committed_shards(tmp_path):
    result = python(FILL_THE_DISK, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    outcomes = dict(line.split(" ", 1) for line in result.stdout.splitlines())
    assert outcomes["0"] != "fits" == outcomes["39200"]
    for room, outcome in outcomes.items():
        assert outcome == "fits" or "Free some space" in outcome
        assert len(Dataset(tmp_path / room).frames(slice(None))) == (12 if outcome == "fits" else 1)
        assert not list((tmp_path / room).glob(".*"))


def test_a_killed_writers_draft_is_removed_but_a_live_ones_is_not(tmp_path):
    write(tmp_path)
    code = """
import os, sys
from latentpilot.data import Dataset, DatasetWriter
dataset = Dataset(sys.argv[1])
writer = DatasetWriter(sys.argv[1], dataset.cameras)
writer.add(0, {"image": dataset.frames(0)[0]})
os._exit(9)
"""
    assert python(code, tmp_path).returncode == 9
    (left,) = tmp_path.glob(".*")
    (mine := tmp_path / ".shard-mine.h5").touch()
    with DatasetWriter(tmp_path, Dataset(tmp_path).cameras) as live:
        live.add(0, {"image": np.zeros((16, 20, 3), np.uint8)})
        assert not left.exists()
        write(tmp_path)
    assert len(Dataset(tmp_path)) == 13
    mine.unlink()
    left.touch()
    with OutputFolder(tmp_path, DATASET_FILES, force=True) as output:
        write(output.path)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("lie", "message"),
    [
        ("foreign", "not a latentpilot shard"),
        ("kind", "holds a latentpilot encoder"),
        ("huge", "over the limit"),
        ("large", "is damaged"),
        ("hollow", "more frames than the file can hold"),
        ("column", "more rows than the file can hold"),
    ],
)
def test_a_shard_that_is_not_what_it_claims(tmp_path, lie, message):
    write(tmp_path)
    with h5py.File(next(tmp_path.glob("*.h5")), "r+") as file:
        header = json.loads(file.attrs.pop("latentpilot"))
        side = {"huge": 100_000, "large": 8000, "hollow": 8000}.get(lie)
        if side:
            header["cameras"]["image"]["shape"] = [side, side, 3]
        if lie == "hollow":
            del file["frames/image"]
            file.create_dataset("frames/image", (6, side, side, 3), "u1", chunks=(1, side, side, 3))
        if lie == "column":
            file.create_dataset("action", (6, 10**10), "f8", chunks=(1, 100))
        if lie != "foreign":
            file.attrs["latentpilot"] = json.dumps(header | {"kind": "encoder" if lie == "kind" else "dataset"})
    with pytest.raises(LatentpilotError, match=message):
        Dataset(tmp_path).column("action")
