import json

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentpilot.data import Dataset, DatasetWriter, LatentpilotError
from latentpilot.data.files import OutputFolder
from latentpilot.data.shard import DATASET_FILES
from latentpilot.data.spec import infer_spec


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
