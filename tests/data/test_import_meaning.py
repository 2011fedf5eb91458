"""What an import stores is what happened, and what it leaves out or guesses is said."""

import io
import json
import shutil
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from latentpilot.data import Dataset, LatentpilotError, import_frames, open_frames

NAN = np.nan
TOP = "observation.images.top"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def load(tmp_path, source):
    """Gives the dataset, and all that the user is told."""

    def load(path=source):
        result = import_frames(path, tmp_path / "out", force=True)
        return Dataset(result.dataset), "\n".join([*result.notes, *result.skipped_files])

    return load


def frame(step):
    """Flat, so that its step can be read back through a lossy codec, and of three different channels."""
    return np.full((32, 48, 3), (10 * step, 128, 250), np.uint8)


def film(steps):
    return np.array([frame(step) for step in steps])


def steps(dataset, key=None):
    return np.rint(dataset.frames(slice(None), key)[:, 0, 0, 0] / 10).astype(int).tolist()


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def images(folder, names, first=0):
    for step, name in enumerate(names, first):
        Image.fromarray(frame(step)).save(made(folder / name))


def lines(path, rows):
    made(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def tub(folder, records, declared=()):
    types = {key: "str" if isinstance(value, str) else "float" for record in records for key, value in record.items()}
    types |= {"cam/image_array": "image_array", **dict(declared)}
    images(folder / "images", [f"{index}.png" for index in range(len(records))])
    rows = [{"_index": index, "cam/image_array": f"{index}.png", **record} for index, record in enumerate(records)]
    lines(folder / "catalog_0.catalog", rows)
    last = {"paths": ["catalog_0.catalog"], "current_index": len(records), "deleted_indexes": []}
    lines(folder / "manifest.json", [list(types), list(types.values()), {}, {}, last])


USER, PILOT = {"user/angle": 0.1, "user/throttle": 0.2}, {"pilot/angle": 0.7, "pilot/throttle": 0.4}


def test_a_tubs_action_follows_its_drive_mode(source, load):
    modes = [USER | PILOT | {"user/mode": mode} for mode in ("user", "local_angle", "local")]
    tub(source, [*modes, USER | {"user/mode": "local"}])
    dataset, told = load()
    assert_array_equal(dataset.column("action"), [(0.1, 0.2), (0.7, 0.2), (0.7, 0.4), (0, 0)])
    assert dataset.column("sensors/user/angle").tolist() == [0.1] * 4 and "AI_THROTTLE_MULT" in told


@pytest.mark.parametrize(
    ("record", "action", "note"),
    [
        ({"user/steering": 0.7, "user/throttle": 0.4}, (0.7, 0.4), ""),
        ({"steering": 0.7, "throttle": 0.4}, (0.7, 0.4), ""),
        (USER | {"angle": 0.7, "throttle": 0.4, "user/mode": "local"}, (0.7, 0.4), ""),
        ({"pilot/steering": 0.7, "pilot/throttle": 0.4}, (0.7, 0.4), "autopilot"),
        (USER | {"user/mode": "local_angle"}, (NAN, 0.2), "lacks its commands"),
        ({"wheel": 0.7, "user/throttle": 0.4}, (NAN, 0.4), "no steering"),
        (USER | {"weather": "wet"}, (0.1, 0.2), '"weather" is left out'),
    ],
)
def test_a_tubs_action_under_any_of_its_names(source, load, record, action, note):
    tub(source, [record] * 2)
    dataset, told = load()
    assert_array_equal(dataset.column("action"), [action] * 2)
    assert note in told and bool(note) == bool(told)


def test_what_is_empty_absent_or_foreign_beside_a_tub_is_named(source, load, capsys):
    tub(source / "good", [USER] * 2, {"cam/depth": "gray16_array"})
    tub(source / "good/images/stray", [])
    shutil.copy(source / "good/catalog_0.catalog", source / "good/catalog_1.catalog")
    (source / "lap.mp4").touch()
    dataset, told = load()
    assert steps(dataset, "image") == [0, 1]
    capsys.readouterr()
    with open_frames(source):
        said = capsys.readouterr().err
    assert all(name in told and name in said for name in ("stray", "cam/depth", "catalog_1.catalog", "lap.mp4"))


@pytest.mark.parametrize(
    "stems",
    [
        [str(round(1700000000.85 + 0.05 * step, 2)) for step in range(8)],
        ["t9.9", "t10", "t10.25", "t10.5", "t11"],
        [f"1.{count}" for count in range(8, 13)],
        ["9.59.59", "10.0.2", "10.0.10"],
    ],
)
def test_names_sort_in_time(source, load, stems):
    images(source, [f"{stem}.png" for stem in stems])
    assert steps(load()[0]) == list(range(len(stems)))


def test_cameras_named_in_front_and_what_images_lose(source, load):
    for first, side in enumerate(["center", "left"]):
        images(source, [f"{side}_{step}.png" for step in range(3)], 5 * first)
    Image.fromarray(frame(0)).convert("RGBA").save(source / "center_0.png")
    dataset, told = load()
    assert (steps(dataset, "center"), steps(dataset, "left")) == ([0, 1, 2], [5, 6, 7])
    assert "center, left" in told and "alpha" in told


@pytest.mark.parametrize(
    "text",
    [
        "image,steering,throttle,speed\n0.png,0.5,1,3\n1.png,-0.25,1,\n2.png,0,0,5\n",
        "\ufeffLap one\r\n\r\nfile;Throttle;Steering (rad);speed\r\n0.png;1;0,5;3\r\n1.png;1;-0,25;NA\r\n2.png;0;0;5",
        "speed,action_0,action_1,path\n5,0,0,/car/img/2.png\n3,0.5,1,/car/img/0.png\nnan,-0.25,1,/car/img/1.png\n",
        "frame\tsteer\tgas\tspeed\n2\t0\t0\t5\n0\t0.5\t1\t3\n1\t-0.25\t1\t\n",
        "steering,throttle,speed\n0.5,1,3\n-0.25,1,\n0,0,5\n",
    ],
)
def test_a_table_beside_images(source, load, text):
    images(source / "frames", ["0.png", "1.png", "2.png"])
    (source / "labels.csv").write_text(text, "utf-8", newline="")
    dataset, told = load()
    assert (steps(dataset, "image"), dataset.episodes) == ([0, 1, 2], 1) and "The action is" in told
    assert_array_equal(dataset.column("action"), [(0.5, 1), (-0.25, 1), (0, 0)])
    assert_array_equal(dataset.column("sensors/speed"), [3, NAN, 5])


@pytest.mark.parametrize("text", ["0.png,0.5\n1.png,-1\n", "7,0.5\n3,-1\n"])
def test_a_table_with_no_header_has_numbered_columns(source, load, text):
    images(source, ["0.png", "1.png"])
    (source / "labels.csv").write_text(text)
    dataset, told = load()
    assert (steps(dataset), dataset.column("sensors/column_2").tolist()) == ([0, 1], [0.5, -1]) and "no actions" in told


@pytest.mark.parametrize("stems", ["abc", [str(1479424215880976320 + step) for step in range(3)]])
def test_a_table_that_names_images_without_their_ending(source, load, stems):
    images(source, [f"{stem}.png" for stem in stems])
    (source / "labels.csv").write_text("image_id,action\n" + "".join(f"{stems[step]},{step}\n" for step in (1, 0, 2)))
    dataset, _ = load()
    assert steps(dataset) == dataset.column("action").tolist() and len(dataset) == 3


@pytest.mark.parametrize(
    ("rows", "order"), [("0.png,5 1.png,6 2.png,0", [0, 1, 2]), ("1.png,6 0.png,5 2.png,0", [2, 0, 1])]
)
def test_a_clock_orders_only_rows_that_do_not_follow_their_images(source, load, rows, order):
    images(source, ["0.png", "1.png", "2.png"])
    (source / "labels.csv").write_text("\n".join(["image,time", *rows.split()]))
    assert steps(load()[0]) == order


@pytest.mark.parametrize("header", ["steering,throttle,angle", "action_x,action_y,action_timestamp"])
def test_readings_and_the_next_row_are_no_part_of_a_step(source, load, header):
    images(source, ["0.png", "1.png"])
    (source / "labels.csv").write_text(f"image,{header},next_image,next_speed\n0.png,1,2,3,1.png,4\n")
    dataset, _ = load()
    assert (list(dataset.cameras), dataset.column("action").tolist()) == (["image"], [[1, 2]])
    assert set(dataset.columns) == {"action", f"sensors/{header.split(',')[2]}"}


def test_hdf5_with_an_episode_for_each_action_and_a_named_type(source, load):
    with h5py.File(source / "play.h5", "w") as file:
        file.update(observations=film(range(4)), action=[1, 2, 3], episode=[7, 7, 8], pose=np.dtype("f4"))
    assert load()[0].episode.tolist() == [0, 0, 1, 1]


def test_a_table_tells_episodes_and_names_what_does_not_fit(source, load):
    images(source, [f"{step}.png" for step in range(5)])
    images(source / "unlabelled", ["0.png"], 9)
    rows = ["0.png,a,1,1,False,x", "gone.png,a,1,2,False,x", "1.png,a,0,4,True,x", "2.png,b,2,8,False,x", "3.png,b"]
    (source / "log.csv").write_text("\n".join(["image,episode,action,reward,terminated,comment", *rows]))
    dataset, told = load()
    assert (steps(dataset), dataset.episode.tolist()) == ([0, 1, 2, 9], [0, 0, 1, 2])
    assert_array_equal(dataset.column("action"), [1, 0, 2, NAN])
    assert_array_equal(dataset.column("reward"), [3, 4, 8, NAN])
    assert dataset.column("terminal")[:3].tolist() == [0, 1, 0]
    assert all(name in told for name in ("log.csv line 3", "log.csv line 6", "3.png, 4.png", '"comment"'))


def test_tables_that_are_about_something_else_are_named_and_stop_nothing(source, load):
    images(source, ["0.png", "1.png"])
    others = {"0.csv": "x\n1\n2", "calibration.csv": "fx,fy\n1,2,3", "imu.csv": "x\n1\n2\n3", "empty.csv": ""}
    for name, text in others.items():
        (source / name).write_text(text)
    dataset, told = load()
    assert (steps(dataset), dataset.columns) == ([0, 1], []) and all(name in told for name in others)


def test_a_missing_image_is_not_taken_from_another_lap(source, load):
    images(source / "lap1", ["0.png"])
    images(source / "lap2", ["0.png", "1.png"], 2)
    (source / "log.csv").write_text(
        "image,action\nlap1/0.png,0\nlap1/1.png,1\nlap2/0.png,2\nlap2/1.png,3\nlap3/1.png,4"
    )
    dataset, _ = load()
    assert steps(dataset) == dataset.column("action").tolist() == [0, 2, 3]
    assert dataset.episode.tolist() == [0, 1, 1]
    (source / "log.csv").write_text("image,action\n0.png,0\n")
    with pytest.raises(LatentpilotError, match=r"could be lap1/0\.png, lap2/0\.png"):
        load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,steering\n0.png,0.5\n1.png,left\n", 'line 3 has "left"'),
        ('image,steering\n0.png,"1,234"\n1.png,5\n', 'line 2 has "1,234"'),
        ("image,steering\n0.png,0,5\n", "line 2 has 3 cells for 2 columns"),
        ("image,steering,steering\n0.png,0,5\n", "two columns"),
    ],
)
def test_an_ambiguous_table_is_refused(source, load, text, message):
    images(source, ["0.png", "1.png"])
    (source / "labels.csv").write_text(text)
    with pytest.raises(LatentpilotError, match=message):
        load()


@pytest.mark.parametrize("header", ["", "center,left,right,steering,throttle,brake,speed\r\n"])
@pytest.mark.parametrize("folder", ["C:\\Users\\José\\sim\\IMG\\", "/home/me/data/IMG/", "IMG/"])
def test_the_udacity_log(source, load, header, folder):
    sides = ("center", "left", "right")
    for first, side in enumerate(sides):
        images(source / "IMG", [f"{side}_10_00_0{step}.jpg" for step in range(3)], 5 * first)
    rows = [[*(f"{folder}{side}_10_00_0{step}.jpg" for side in sides), f"{step}E-01, 1, 0, 30"] for step in range(3)]
    (source / "driving_log.csv").write_bytes((header + "\r\n".join(map(", ".join, rows))).encode("cp1252"))
    dataset, _ = load()
    assert [steps(dataset, side) for side in sides] == [[0, 1, 2], [5, 6, 7], [10, 11, 12]]
    assert_array_equal(dataset.column("action"), [(step / 10, 1, 0) for step in range(3)])
    assert dataset.column("sensors/speed").tolist() == [30] * 3
    for path in (source / "IMG").glob("left*"):
        path.unlink()
    dataset, told = load()
    assert list(dataset.cameras) == ["center", "right"] and "is there: left" in told


def video(path, frames, codec="libx264", form="yuv420p"):
    with av.open(str(made(path)), "w") as file:
        stream = file.add_stream(codec, 10, width=48, height=32, pix_fmt=form)
        stream.options = {"x265-params": "lossless=1:log-level=none:pools=none"} if codec == "libx265" else {}
        for each in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(each, "rgb24" if each.ndim == 3 else form)))
        file.mux(stream.encode())


def lerobot(root, *, places=((0, 0), (0, 0.4), (1, 0)), length=4, clock=0.0, cameras=(TOP,), info=None, **columns):
    """Three episodes of four steps, the first two in one video. `places` are the index's (video, second) for each."""
    features = {key: {"dtype": "video", "shape": [32, 48, 3], "info": info} for key in cameras}
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{video_key}/{file_index}.mp4"}
    lines(root / "meta/info.json", [{"codebase_version": "v3.0", "fps": 10, "features": features, **paths}])
    step = np.arange(12)
    table = {"action": step, "timestamp": clock + step % 4 / 10, "episode_index": step // 4}
    pq.write_table(pa.table(table | columns), made(root / "data/0.parquet"))
    index = []
    for episode, (file, start) in enumerate(places):
        place = {"chunk_index": 0, "file_index": file, "from_timestamp": start, "to_timestamp": start + 0.4}
        index.append({"episode_index": episode, "length": length, "data/chunk_index": 0, "data/file_index": 0})
        index[-1] |= {f"videos/{key}/{field}": value for key in cameras for field, value in place.items()}
    pq.write_table(pa.Table.from_pylist(index), made(root / "meta/episodes/0.parquet"))
    video(root / f"videos/{TOP}/0.mp4", film(range(8)))
    video(root / f"videos/{TOP}/1.mp4", film(range(8, 12)))


@pytest.mark.parametrize("clock", [0.05, 0.1, 1700000000.0])
def test_lerobot_with_an_absent_camera_and_a_late_clock(source, load, clock):
    lerobot(source, clock=clock, cameras=(TOP, "side"), remark=["text"] * 12)
    dataset, told = load()
    assert steps(dataset, TOP) == dataset.column("action").tolist() == list(range(12))
    assert 'camera "side" is left out' in told and '"remark" is left out' in told


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"places": [(1, 0), (1, 0.4), (1, 0.8)]}, "in a video of 0.4 s"),
        ({"places": [(0, 0), (0, 0), (1, 0)]}, "within another episode"),
        ({"length": 5}, "4 rows, not 5"),
        ({"timestamp": np.tile([0.1, 0, 0.2, 0.3], 3)}, "out of order"),
    ],
)
def test_a_lerobot_index_that_contradicts_its_files(source, load, change, message):
    lerobot(source, **change)
    with pytest.raises(LatentpilotError, match=f"contradicts .*{message}"):
        load()


@pytest.mark.parametrize(
    ("kind", "message"), [("videos/*/*top/episode_00000{}.mp4", "5 rows, but 3 frames"), ("data/*/*0{}.*", "should be")]
)
def test_lerobot_2_with_two_files_exchanged(source, load, kind, message):
    shutil.unpack_archive(Path(__file__).with_name("samples") / "lerobot2.tar.xz", source, filter="data")
    first, second = (next((source / "sample").glob(kind.format(episode))) for episode in (0, 1))
    spare = first.rename(source / "spare")
    second.rename(first)
    spare.rename(second)
    with pytest.raises(LatentpilotError, match=message):
        load()


@pytest.mark.parametrize(("log", "unit", "scale"), [(True, None, 1), (False, "mm", 1), (True, "m", 1e-3)])
def test_lerobot_depth_codes_become_distances(source, load, log, unit, scale):
    info = {"video.depth_min": 0.01, "video.depth_max": 8.0, "video.shift": 3.5, "video.use_log": log}
    lerobot(source, info=info | {"depth_unit": unit})
    millimetres = np.tile([0.0, 500, 1000, 3000], (32, 12))
    near, far, at = (np.log(each + 3500) if log else each for each in (10, 8000, millimetres))
    codes = np.rint(4095 * (at - near) / (far - near)).clip(0).astype(np.uint16)
    for file, count in enumerate([8, 4]):
        video(source / f"videos/{TOP}/{file}.mp4", [codes] * count, "libx265", "gray12le")
    assert_allclose(load()[0].frames([11])[0, ..., 0], millimetres * scale, rtol=3e-3)


LAST = np.arange(12) % 4 == 3


@pytest.mark.parametrize(
    ("columns", "terminal"),
    [
        ({}, []),
        ({"next.success": np.arange(12) == 7}, [7]),
        ({"next.truncated": np.arange(12) == 7}, [3, 11]),
        ({"next.reward": np.eye(12)[11]}, [11]),
        ({"is_terminal": np.arange(12) == 3}, [3]),
    ],
)
def test_lerobot_time_outs_are_not_terminal(source, load, columns, terminal):
    lerobot(source, **{"next.done": LAST}, **columns)
    assert np.flatnonzero(load()[0].column("terminal")).tolist() == terminal


def test_robomimic_time_outs_are_not_terminal_and_empty_demos_are_named(source, load):
    demos = [([0, 0, 0], [0, 0, 1]), ([0, 1, 1], [0, 0, 1]), ([0.2, 1, 1], [0, 1, 1]), ([0.1, 0.2], [0, 1]), ([], [])]
    with h5py.File(source / "demo.hdf5", "w") as file:
        for index, (rewards, dones) in enumerate(demos):
            demo = file.create_group(f"data/demo_{index}")
            demo.update(
                {"obs/image": film(range(3))[: len(dones)], "rewards": rewards, "dones": dones, "states": dones}
            )
            demo["actions"], demo.attrs["num_samples"] = np.ones((len(dones), 2)), len(dones)
    dataset, told = load()
    assert dataset.column("terminal").tolist() == [0, 0, 0, 0, 0, 1, 0, 1, 1, 0, 0]
    assert all(name in told for name in ("time-outs", "states", "demo_4"))
    with h5py.File(source / "demo.hdf5", "r+") as file:
        file["data/demo_1"].attrs["num_samples"] = 9
    with pytest.raises(LatentpilotError, match="demo_1 has 3 actions, but num_samples 9"):
        load()


def test_an_old_gym_done_is_terminal_only_before_the_longest_episode(source, load):
    done = np.isin(np.arange(10), [3, 5, 9])
    np.savez(source / "all", obs=film(range(10)), next_obs=film(range(10)), done=done, reward=np.ones(10))
    dataset, told = load()
    assert (dataset.episodes, np.flatnonzero(dataset.column("terminal")).tolist()) == (3, [5])
    assert "next_obs" in told


def test_dreamers_actions_belong_to_the_frame_before(source, load):
    action = np.array([[0.0, 0], [1, 1], [2, 2]])
    np.savez(source / "0", image=film(range(3)), action=action, reward=[0, 5, 6], is_first=[1, 0, 0])
    dataset, told = load()
    assert_array_equal(dataset.column("action"), [[1, 1], [2, 2], [NAN, NAN]])
    assert_array_equal(dataset.column("reward"), [5, 6, NAN])
    assert "Dreamer" in told


@pytest.mark.parametrize("as_jpeg", [False, True])
def test_minaris_short_byte_vectors_are_sensors(source, load, as_jpeg):
    seen = {"rgb": film(range(3)), "lives": np.array([[255, 216, 255], [90, 90, 90], [9, 9, 9]], np.uint8)}
    space = spaces.Dict({key: spaces.Box(0, 255, value.shape[1:], np.uint8) for key, value in seen.items()})
    storage = MinariStorage.new(source / "data", space, spaces.Discrete(2), None, "hdf5")
    flags = {"terminations": [False, False], "truncations": [False, True], "infos": {"score": np.arange(3)}}
    storage.update_episodes([EpisodeBuffer(observations=seen, actions=[0, 1], rewards=[0, 1], **flags)])
    if as_jpeg:
        with h5py.File(source / "data/main_data.hdf5", "r+") as file:
            del file["episode_0/observations/lives"]
            rows = file.create_dataset("episode_0/observations/lives", (3,), h5py.vlen_dtype(np.uint8))
            for index, row in enumerate(seen["lives"]):
                Image.fromarray(row).save(buffer := io.BytesIO(), "JPEG", quality=100)
                rows[index] = np.frombuffer(buffer.getvalue(), np.uint8)
    dataset, told = load()
    assert list(dataset.cameras) == ["rgb"] and not dataset.column("terminal").any() and "infos" in told
    assert_allclose(dataset.column("sensors/lives"), seen["lives"], atol=2 * as_jpeg)


@pytest.mark.parametrize("compress", [False, True])
def test_aloha(source, load, compress):
    for episode, first in [(2, 0), (10, 3)]:
        with h5py.File(source / f"episode_{episode}.hdf5", "w") as file:
            for camera, start in [("cam_high", first), ("cam_wrist", first + 10)]:
                rows = film(range(start, start + 3))
                if compress:
                    files = [cv2.imencode(".jpg", each)[1].ravel() for each in rows]
                    rows = np.array([np.pad(each, (0, 2000 - len(each))) for each in files])
                file[f"observations/images/{camera}"] = rows
            file.update({"observations/qpos": np.ones((3, 14)), "action": np.full((3, 14), first)})
            file.update(base_action=np.full((3, 2), 7), compress_len=np.ones((2, 3)))
    (source / "episode_11.hdf5").touch()
    dataset, told = load()
    assert dataset.episode.tolist() == [0, 0, 0, 1, 1, 1] and "episode_11.hdf5" in told
    assert_allclose(dataset.frames(slice(None), "cam_high"), film(range(6)), atol=3)
    assert steps(dataset, "cam_wrist") == list(range(10, 16))
    assert sorted(dataset.columns) == ["action", "sensors/qpos"]
    assert dataset.column("action")[3].tolist() == [3] * 14 + [7, 7]


def replay_buffer(store, ends=(2, 5), form=2, dtype="f4", **options):
    root = zarr.open_group(store, mode="w", zarr_format=form)
    root.create_array("data/img", data=film(range(5)).astype(dtype), chunks=(1, 32, 48, 3), **options)
    root.create_array("data/action", data=np.arange(10.0).reshape(5, 2))
    root.create_array("data/keypoint", data=np.ones((5, 9, 2)))
    root.create_array("meta/episode_ends", data=np.array(ends))


@pytest.mark.parametrize("form", [2, 3])
def test_diffusion_policy_as_a_folder_and_a_zip(source, load, form):
    replay_buffer(source / "pusht.zarr", form=form)
    packed = shutil.make_archive(str(source.parent / "pusht.zarr"), "zip", source / "pusht.zarr")
    for path in (source, source / "pusht.zarr", packed):
        dataset, told = load(path)
        assert (dataset.episode.tolist(), dataset.cameras["img"].dtype, told) == ([0, 0, 1, 1, 1], "uint8", "")
        assert_array_equal(dataset.frames(slice(None)), film(range(5)))
        assert_array_equal(dataset.column("action"), np.arange(10).reshape(5, 2))
        assert dataset.column("sensors/keypoint").shape == (5, 9, 2)


def test_zarr_frames_in_jpeg_xl_that_are_absent_or_damaged(source, load):
    from imagecodecs.numcodecs import Jpegxl, register_codecs

    register_codecs(["imagecodecs_jpegxl"], verbose=False)
    replay_buffer(source, dtype="u1", compressors=Jpegxl(lossless=True))
    zarr.create_array(source / "data/task", shape=(5,), dtype=str, zarr_format=2)[:] = ["push"] * 5
    (source / "data/img/1.0.0.0").unlink()
    (source / "data/img/3.0.0.0").write_bytes(b"damaged")
    dataset, told = load()
    assert steps(dataset) == [0, 2, 4] and all(name in told for name in ("img[1]", "img[3]", '"task"'))


@pytest.mark.parametrize("ends", [(2, 4), (2, 9), (6, 5)])
def test_episode_ends_that_contradict_the_arrays(source, load, ends):
    replay_buffer(source, ends)
    with pytest.raises(LatentpilotError, match="episode_ends"):
        load()


@pytest.mark.parametrize("place", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}])
def test_no_zarr_codec_unpickles(source, load, place):
    replay_buffer(source)
    header = source / "data/action/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": None} | place))
    (source / "data/action/0.0").write_bytes(f"cos\nmkdir\n(V{source / 'ran'}\ntR.".encode())
    with pytest.raises(LatentpilotError, match='codec "pickle"'):
        load()
    assert not (source / "ran").exists()


@pytest.mark.parametrize("name", ["0.png", "lap.mp4", "0.npz", "demo.hdf5", "laps.zip"])
def test_git_lfs_pointers_are_named(source, load, name):
    (source / name).write_text(POINTER)
    with pytest.raises(LatentpilotError, match=f"Git LFS pointers stand in for {name}.*git lfs pull"):
        load(source / name)


def test_git_lfs_pointers_among_real_files_are_named(source, load):
    lerobot(source)
    (source / f"videos/{TOP}/0.mp4").write_text(POINTER)
    dataset, told = load()
    assert steps(dataset) == [8, 9, 10, 11] and "Git LFS" in told
