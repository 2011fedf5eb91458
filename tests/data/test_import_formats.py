"""Round trips. The archives in samples/ were written by each format's own library: see samples/make.py."""

import json
import runpy
import shutil
import zipfile
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from latentpilot.data import Dataset, LatentpilotError, import_frames
from latentpilot.data.importers import video

SAMPLES = Path(__file__).with_name("samples")
shade, stripes, depth = map(runpy.run_path(str(SAMPLES / "make.py")).get, ["shade", "stripes", "depth"])
RNG = np.random.default_rng(0)
NAN = np.nan


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def load(tmp_path):
    def load(source, **options):
        result = import_frames(source, tmp_path / "out", force=True, **options)
        return Dataset(result.dataset), result.skipped_files

    return load


def pixels(dataset, key=None):
    return dataset.frames(slice(None), key)


def noise(*shape, dtype="u1"):
    return RNG.integers(0, np.iinfo(dtype).max, shape, dtype)


def assert_shades(frames, steps):
    assert_allclose(frames, [shade(step) for step in steps], atol=6)


def unpack(name, folder):
    shutil.unpack_archive(SAMPLES / f"{name}.tar.xz", folder, filter="data")


@pytest.mark.parametrize("tub", ["tub1", "tub2"])
def test_tubs_written_by_donkeycar(source, load, tub):
    unpack("tubs", source)
    dataset, skipped = load(source / tub)
    steps = [step for step in range(12) if step != 4]
    assert (skipped, dataset.episode.tolist()) == ((), [0] * 4 + [1] * 7)
    assert_array_equal(dataset.column("action"), [(step / 10, 0.5) for step in steps])
    assert_array_equal(dataset.column("sensors/imu/acl"), [(step, -step) for step in steps])
    assert_shades(pixels(dataset, "cam/image_array" if tub == "tub1" else "image"), steps)
    if tub == "tub1":
        assert_array_equal(pixels(dataset, "cam/depth")[..., 0], [depth(step) for step in steps])


def test_tub_1_after_a_power_cut(source, load):
    unpack("tubs", source)
    (source / "tub1/record_2.json").write_bytes(b"")
    (source / "tub1/12_cam-image_array_.jpg").write_bytes(b"")
    dataset, skipped = load(source / "tub1")
    assert (len(dataset), skipped) == (9, ("record_2.json", "12_cam-image_array_.jpg"))
    (source / "tub1/exclude.json").write_text("[5,")
    with pytest.raises(LatentpilotError, match=r"exclude\.json is not"):
        load(source / "tub1")


@pytest.mark.parametrize("name", ["lerobot2", "lerobot3"])
def test_datasets_written_by_lerobot(load, name):
    dataset, skipped = load(SAMPLES / f"{name}.tar.xz")
    steps = np.arange(12)
    assert (skipped, dataset.episode.tolist()) == ((), [0] * 5 + [1] * 3 + [2] * 4)
    assert_shades(pixels(dataset, "observation.images.top"), steps)
    assert_shades(pixels(dataset, "observation.images.side"), 11 - steps)
    assert_array_equal(pixels(dataset, "observation.images.wrist"), [stripes(step) for step in steps])
    assert_array_equal(pixels(dataset, "observation.depth")[..., 0], [depth(step) for step in steps])
    assert sorted(dataset.columns) == ["action", "reward", "sensors/observation.state", "terminal"]
    assert_array_equal(dataset.column("action"), np.c_[steps, -steps])
    assert_array_equal(dataset.column("sensors/observation.state")[:, 0], steps)
    assert_array_equal(dataset.column("reward"), steps / 2)
    # next.done marks every end, so by itself it shows no termination.
    assert not dataset.column("terminal").any()


def test_lerobot_3_finds_an_episode_in_the_middle_of_a_video(source, load):
    import pyarrow.parquet as pq

    unpack("lerobot3", source)
    table = next(source.glob("sample/data/*/*.parquet"))
    pq.write_table(pq.read_table(table).take([8, 9, 10, 11, 5, 6, 7]), table)
    assert_shades(pixels(load(source)[0], "observation.images.top"), [8, 9, 10, 11, 5, 6, 7])


def test_a_partly_copied_lerobot_dataset(source, load):
    unpack("lerobot2", source)
    root = source / "sample"
    (root / "data/chunk-000/episode_000000.parquet").write_bytes(b"PAR1")
    (root / "videos/chunk-000/observation.images.side/episode_000001.mp4").unlink()
    dataset, skipped = load(root)
    assert_shades(pixels(dataset, "observation.images.top"), range(8, 12))
    assert len(skipped) == 4 and "episode_000000.parquet" in skipped[0] and "episode_000001.mp4" in skipped[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v4.0"}, "only versions 2 and 3"),
        ({"data_path": "../{episode_index}.parquet"}, "within the dataset"),
        ({"video_path": "{video_key.__class__}"}, "within the dataset"),
        ({"fps": 0}, "fps"),
        ({"features": {"observation.images.top": {"dtype": "vidoe", "shape": [64, 80, 3]}}}, "Correct its dtype"),
    ],
)
def test_lerobot_info_is_checked(source, load, change, message):
    unpack("lerobot2", source)
    info = source / "sample/meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | change))
    with pytest.raises(LatentpilotError, match=message):
        load(source)


def write_video(path, frames, codec="libx264", form="yuv420p", turn=0, colours=None, container=None, **options):
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, 30, options={"x265-params": "log-level=none:pools=none", **options})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], form
        if turn:
            stream.set_display_rotation(turn)
        for each in frames:
            frame = av.VideoFrame.from_ndarray(each, "rgb24" if each.ndim == 3 else form)
            if colours:
                frame, stream.codec_context.colorspace = frame.reformat(format=form, dst_colorspace=colours), 1
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1"])
def test_each_video_is_an_episode(source, load, codec):
    write_video(source / "lap10.mp4", [shade(step) for step in range(8, 12)], codec)
    write_video(source / "lap9.MKV", [shade(step) for step in range(8)], codec)
    Image.fromarray(shade(0)).save(source / "preview.jpg")
    dataset, skipped = load(source)
    assert (skipped, dataset.episode.tolist()) == ((), [0] * 8 + [1] * 4)
    assert_shades(pixels(dataset), range(12))
    assert_shades(pixels(load(source, every=3)[0]), [0, 3, 6, 8, 11])


def test_lossless_video_keeps_its_pixels_and_depth_and_is_turned_upright(source, load):
    colour, deep = noise(3, 32, 48, 3), noise(3, 32, 48, dtype="u2")
    write_video(source / "phone.mp4", colour, "libx264rgb", "rgb24", turn=-90, qp="0")
    write_video(source / "depth.mkv", deep, "ffv1", "gray16le")
    # A display matrix counts anticlockwise, so a phone that is held upright writes -90.
    assert_array_equal(pixels(load(source / "phone.mp4")[0]), np.rot90(colour, -1, (1, 2)))
    assert_array_equal(pixels(load(source / "depth.mkv")[0])[..., 0], deep)


def test_hd_colours_follow_the_videos_own_matrix(source, load):
    write_video(source / "hd.mp4", [shade(0), shade(11)], colours="ITU709")
    assert_shades(pixels(load(source)[0]), [0, 11])


@pytest.mark.parametrize("threads_from", [0, 10**9])
def test_damage_in_a_video_is_skipped_up_to_the_next_key_frame(source, load, monkeypatch, threads_from):
    monkeypatch.setattr(video, "_THREADS_FROM_PIXELS", threads_from)
    frames, path = noise(12, 32, 48, 3), source / "lap.mp4"
    write_video(
        path, frames, "libx264rgb", "rgb24", container={"movflags": "faststart"}, qp="0", g="4", sc_threshold="0"
    )
    with av.open(str(path)) as file:
        packets = [(packet.pos, packet.size) for packet in file.demux()]
    whole = path.read_bytes()
    start, size = packets[5]
    path.write_bytes(whole[:start] + bytes(size) + whole[start + size :])
    (source / "empty.mp4").touch()
    dataset, skipped = load(source)
    assert skipped == ("empty.mp4", "lap.mp4 at 0.167 s", "lap.mp4 at 0.200 s", "lap.mp4 at 0.233 s")
    assert_array_equal(pixels(dataset), frames[[0, 1, 2, 3, 4, 8, 9, 10, 11]])
    path.write_bytes(whole[: packets[6][0]])
    dataset, skipped = load(path)
    assert skipped == ("lap.mp4 from 0.200 s on",)
    assert_array_equal(pixels(dataset), frames[:6])


def test_a_playlist_with_a_videos_name_is_not_followed(source, load):
    write_video(source / "other.mp4", [shade(0)])
    (source / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(LatentpilotError, match="none of its frames"):
        load(source / "list.mp4")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_episodes(source, load, save):
    frames, action = noise(7, 20, 24, 3), RNG.normal(size=(6, 3))
    save(source / "2.npz", obs=frames[:4], action=action[:3], reward=[1, 2, 3], terminal=[0, 0, 1], info=[{}] * 3)
    save(source / "10.npz", obs=np.asfortranarray(frames[4:]), action=action[3:], speed=[7.0, 8.0, 9.0])
    (source / "11.npz").write_bytes((source / "10.npz").read_bytes()[:-50])
    dataset, skipped = load(shutil.make_archive(str(source), "zip", source))
    assert (skipped, dataset.episode.tolist()) == (("11.npz",), [0, 0, 0, 0, 1, 1, 1])
    assert_array_equal(pixels(dataset, "image"), frames)
    assert_array_equal(dataset.column("action"), np.insert(action, 3, NAN, axis=0))
    assert_array_equal(dataset.column("reward")[:4], [1, 2, 3, NAN])
    assert_array_equal(dataset.column("terminal")[:4], [0, 0, 0, 1])
    assert_array_equal(dataset.column("sensors/speed")[4:], [7, 8, 9])


def test_one_npz_with_several_episodes_and_cameras(source, load):
    colour, deep = noise(6, 3, 20, 24), RNG.random((6, 20, 24)).astype(">f4")
    np.savez(source / "all.npz", rgb=colour, depth=deep, terminals=[0, 1, 0, 0, 0, 0], timeouts=[0, 0, 0, 1, 0, 0])
    dataset, _ = load(source / "all.npz")
    assert (dataset.episode.tolist(), dataset.cameras["rgb"].layout) == ([0, 0, 1, 1, 2, 2], "CHW")
    assert_array_equal(pixels(dataset, "rgb"), colour.transpose(0, 2, 3, 1))
    assert_array_equal(pixels(dataset, "depth")[..., 0], deep)
    dataset, _ = load(source / "all.npz", size=(10, 12))
    assert dataset.cameras["rgb"].shape == (3, 10, 12)
    assert_array_equal(pixels(dataset, "depth")[..., 0], deep[:, 1::2, 1::2])


def test_every_keeps_each_episodes_return_and_end(source, load):
    for name in "ab":
        np.savez(
            source / name,
            obs=noise(9, 20, 24, 3),
            action=np.arange(8),
            reward=2 ** np.arange(8),
            terminated=np.arange(8) == 7,
        )
    dataset, _ = load(source, every=3)
    assert dataset.column("reward").tolist() == [1 + 2 + 4, 8 + 16 + 32, 64 + 128] * 2
    assert dataset.column("action").tolist() == [0, 3, 6] * 2
    assert dataset.column("terminal").tolist() == [0, 0, 1] * 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": np.array([{}, {}])}, "pickled"),
        ({"obs": noise(4, 20, 24, 3), "action": np.array([{}] * 4)}, "pickled"),
        ({"obs": np.zeros((4, 7))}, "holds no images"),
        ({"obs": noise(4, 20, 24, 3), "action": np.zeros(2)}, '4 frames, but 2 rows of "action"'),
    ],
)
def test_unusable_npz(source, load, arrays, message):
    np.savez(source / "0.npz", **arrays)
    with pytest.raises(LatentpilotError, match=message):
        load(source)


@pytest.mark.parametrize(
    ("shape", "message"), [((9, 90_000, 90_000, 3), "over the limit of 8192"), ((10**11, 20, 24, 3), "none of its")]
)
def test_an_npz_header_that_claims_too_much(source, load, shape, message):
    with zipfile.ZipFile(source / "0.npz", "w") as file, file.open("obs.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(LatentpilotError, match=message):
        load(source)


def write_minari(folder, form, jpeg):
    observation = spaces.Dict(
        cameras=spaces.Dict(rgb=spaces.Box(0, 255, (32, 40, 3), np.uint8), depth=spaces.Box(0, 9, (20, 24))),
        arm=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(9)]),
    )
    storage = MinariStorage.new(folder / "data", observation, spaces.Box(-1, 1, (2,)), None, form, jpeg_encoding=jpeg)
    episodes = []
    for steps in [3, 1] * 5 + [2]:
        # Equal frames give JPEGs of one length, which Minari stores in another way.
        rgb = noise(steps + 1, 32, 40, 3) if steps > 1 else np.full((2, 32, 40, 3), len(episodes), np.uint8)
        cameras = {"rgb": rgb, "depth": RNG.random((steps + 1, 20, 24), np.float32)}
        seen = {"cameras": cameras, "arm": (RNG.random((steps + 1, 2), np.float32), np.arange(steps + 1))}
        actions, ends = RNG.random((steps, 2), np.float32), np.arange(steps) == steps - 1
        flags = {"terminations": list(ends & (steps == 3)), "truncations": list(ends & (steps != 3))}
        episodes.append(EpisodeBuffer(observations=seen, actions=actions, rewards=list(RNG.random(steps)), **flags))
    storage.update_episodes(episodes)
    return list(storage.get_episodes(range(len(episodes))))


@pytest.mark.parametrize(("form", "jpeg"), [("hdf5", True), ("hdf5", False), ("arrow", True), ("parquet", False)])
def test_minari_gives_what_its_own_reader_does(source, load, form, jpeg):
    episodes = write_minari(source, form, jpeg)
    dataset, skipped = load(source)

    def expected(pick):
        return np.concatenate([pick(episode) for episode in episodes])

    assert (skipped, dataset.episodes) == ((), 11)
    assert_array_equal(pixels(dataset, "cameras/rgb"), expected(lambda e: e["observations"]["cameras"]["rgb"]))
    assert_array_equal(
        pixels(dataset, "cameras/depth")[..., 0], expected(lambda e: e["observations"]["cameras"]["depth"])
    )
    assert_array_equal(dataset.column("sensors/arm/0"), expected(lambda e: e["observations"]["arm"][0]))
    assert_array_equal(dataset.column("sensors/arm/1"), expected(lambda e: e["observations"]["arm"][1]))
    assert_array_equal(dataset.column("action"), expected(lambda e: [*e["actions"], (NAN, NAN)]))
    assert_array_equal(dataset.column("reward"), expected(lambda e: [*e["rewards"], NAN]))
    assert_array_equal(dataset.column("terminal"), expected(lambda e: [False, *e["terminations"]]))


def test_minari_with_a_damaged_frame_and_an_env_that_must_not_be_made(source, load, monkeypatch):
    episodes = write_minari(source, "hdf5", True)
    with h5py.File(source / "data/main_data.hdf5", "r+") as file:
        file["episode_0/observations/cameras/rgb"][1] = np.zeros(5, np.uint8)
    (source / "named_env.py").write_text(f"open({str(source / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(source)
    spec = json.dumps({"id": "Named-v0", "entry_point": "named_env:Env", "additional_wrappers": []})
    (source / "data/metadata.json").write_text(json.dumps({"data_format": "hdf5", "env_spec": spec}))
    dataset, skipped = load(source)
    assert skipped == ("data/main_data.hdf5 episode_0 cameras/rgb[1]",)
    assert dataset.column("reward")[0] == pytest.approx(episodes[0]["rewards"][:2].sum())
    assert not (source / "ran").exists()


def test_robomimic(source, load):
    front, deep, action = noise(11, 3, 20, 24, 3), RNG.random((11, 3, 20, 24, 1), np.float32), RNG.random((11, 3, 7))
    with h5py.File(source / "image.hdf5", "w") as file:
        for index in range(11):
            demo = file.create_group(f"data/demo_{index}")
            demo.create_dataset("obs/agentview_image", data=front[index], compression="gzip")
            demo.update({"obs/agentview_depth": deep[index], "obs/robot0_eef_pos": action[index, :, :3]})
            demo.update(actions=action[index], rewards=[0.0, 0.0, 1.0], dones=[0, 0, 1], states=np.zeros((3, 9)))
            if index % 2:
                demo["next_obs/agentview_image"] = np.roll(front[index], -1, 0)
        file["mask/train"] = [b"demo_0"]
    dataset, skipped = load(source / "image.hdf5")
    assert (skipped, dataset.episode.tolist()) == ((), np.repeat(range(11), 3).tolist())
    assert_array_equal(pixels(dataset, "agentview_image"), np.concatenate(front))
    assert_array_equal(pixels(dataset, "agentview_depth"), np.concatenate(deep))
    assert_array_equal(dataset.column("action"), np.concatenate(action))
    assert_array_equal(dataset.column("sensors/robot0_eef_pos"), np.concatenate(action)[:, :3])
    assert dataset.column("reward").tolist() == dataset.column("terminal").tolist() == [0, 0, 1] * 11


def test_hdf5_files_without_frames(source, load):
    path = source / "demo.hdf5"
    with h5py.File(path, "w") as file:
        file["data/demo_0/states"] = np.zeros((3, 9))
    with pytest.raises(LatentpilotError, match=r"holds no images.*dataset_states_to_obs"):
        load(path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(LatentpilotError, match=r"demo\.hdf5\. It is damaged"):
        load(path)
    h5py.File(path, "w").close()
    with pytest.raises(LatentpilotError, match="no data/demo_N"):
        load(path)
