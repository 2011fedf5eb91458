import json
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from latentpilot.data import Dataset, LatentpilotError, import_frames, open_frames
from latentpilot.data.importers import archive, convert
from latentpilot.data.system.progress import Progress

INPUTS = {"cam/image_array": "image_array", "user/angle": "float", "user/throttle": "float", "user/mode": "str"}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def noise(seed, shape=(12, 16, 3), dtype="u1"):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype)


def save(path, frame, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(frame).save(path, **options)
    return frame


def frames(out, key=None):
    return Dataset(out).frames(slice(None), key)


def make_tub(folder, count, *, deleted=(), per_catalog=100, inputs=None, extra=lambda index: {}):
    catalogs = {}
    for index in range(count):
        save(folder / f"images/{index}.png", noise(index))
        record = {"_index": index, "cam/image_array": f"{index}.png", "user/angle": index / 10, "user/throttle": 0.5}
        line = json.dumps(record | {"user/mode": "user"} | extra(index))
        catalogs.setdefault(f"catalog_{index // per_catalog}.catalog", []).append(line)
    for name, lines in catalogs.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    types = INPUTS | (inputs or {})
    last = {"paths": list(catalogs), "current_index": count, "deleted_indexes": list(deleted)}
    (folder / "manifest.json").write_text("\n".join(map(json.dumps, [list(types), list(types.values()), {}, {}, last])))


def refused(source, out, message, **options):
    with pytest.raises(LatentpilotError, match=message):
        import_frames(source, out, **options)
    assert not out.exists()


def test_images_keep_their_pixels_in_natural_order_with_folders_as_episodes(source, out):
    names = ["lap2/1.png", "lap2/2.PNG", "lap2/10.bmp", "lap10/0.5.png", "lap10/1.5.tif"]
    expected = [save(source / name, noise(seed)) for seed, name in enumerate(names)]
    for hidden in ("lap2/._1.png", ".thumbnails/1.png", "__MACOSX/1.png"):
        save(source / hidden, noise(9))
    (source / "notes.txt").write_text("sunny")
    result = import_frames(source, out)
    assert (result.dataset, result.frames, result.episodes, result.skipped, result.interrupted) == (out, 5, 2, 0, False)
    assert_array_equal(frames(out, "image"), expected)
    assert Dataset(out).episode.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.filterwarnings("error")
def test_grey_alpha_palette_and_rotated_images_become_upright_rgb(source, out):
    grey = save(source / "0.png", noise(0, (12, 16)))
    alpha = save(source / "1.png", noise(1, (12, 16, 4)))
    palette = Image.fromarray(noise(2)).quantize(8)
    palette.save(source / "2.png", transparency=bytes([0, 128]))
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = save(source / "3.png", noise(3, (16, 12, 3)), exif=exif)
    import_frames(source, out)
    expected = [np.dstack([grey] * 3), alpha[..., :3], np.array(palette.convert("RGB")), np.rot90(sideways, -1)]
    assert_array_equal(frames(out), expected)


@pytest.mark.parametrize(("dtype", "ending"), [("u1", "png"), ("u2", "png"), (">u2", "tif"), ("f4", "tif")])
def test_one_channel_keeps_its_precision(source, out, dtype, ending):
    frame = save(source / f"0.depth.{ending}", noise(0, (12, 16), "u2").astype(dtype))
    import_frames(source, out)
    assert_array_equal(frames(out, "image"), frame[None, ..., None])
    assert frames(out).dtype.name == frame.dtype.name


def test_colour_beside_depth_is_two_cameras(source, out):
    colour = [save(source / f"f{index}.color.png", noise(index)) for index in range(4)]
    depth = [save(source / f"f{index}.depth.png", noise(index, (24, 32), "u2")) for index in range(3)]
    (source / "f0.pose.txt").write_text("0 0 0")
    assert import_frames(source, out).skipped_files == ("f3.color.png",)
    assert_array_equal(frames(out, "color"), colour[:3])
    assert_array_equal(frames(out, "depth")[..., 0], depth)
    import_frames(source, out, size=(8, 10), force=True)
    assert frames(out, "depth").shape == (3, 8, 10, 1)
    assert np.isin(frames(out, "depth"), depth).all()


def test_mixed_sizes_name_the_odd_file_and_the_option_that_works(source, out):
    for index in range(4):
        save(source / f"{index}.png", noise(index, (12, 16, 3) if index < 2 else (20, 20, 3)))
    refused(source, out, r"2\.png is 20x20.*--size HxW")
    import_frames(source, out, size=(12, 16))
    assert frames(out).shape == (4, 12, 16, 3)
    save(source / "4.png", noise(0, (12, 16), "u2"))
    refused(source, out.with_name("other"), r"4\.png is 12x16 depth.*separately", size=(12, 16))


def test_damaged_images_are_skipped_and_named(source, out):
    for index in range(4):
        save(source / f"{index}.jpg", noise(index))
    (source / "0.jpg").write_bytes(b"")
    (source / "2.jpg").write_bytes((source / "2.jpg").read_bytes()[:-60])
    result = import_frames(source, out)
    assert (result.frames, result.episodes, result.skipped, result.skipped_files) == (2, 1, 2, ("0.jpg", "2.jpg"))


def test_every_counts_within_each_episode(source, out):
    for index in range(8):
        save(source / f"{index // 4}/{index}.png", noise(index))
    import_frames(source, out, every=3)
    assert_array_equal(frames(out), [noise(index) for index in (0, 3, 4, 7)])


def test_unusable_sources_and_options_leave_no_output(source, out):
    refused(source / "nowhere", out, "does not exist")
    refused(source, out, "is empty")
    (source / "notes.txt").write_text("sunny")
    refused(source, out, "no known format")
    refused(source / "notes.txt", out, "no known format")
    (source / "0.png").touch()
    refused(source, out, r"none of its frames can be read, starting with 0\.png")
    refused(source, out, "--every", every=0)
    refused(source, out, "--size", size=(0, 4))


def test_an_existing_dataset_needs_force_and_survives_a_failed_import(source, out):
    frame = save(source / "0.png", noise(0))
    import_frames(source, out)
    with pytest.raises(LatentpilotError, match="--force"):
        import_frames(source, out)
    save(source / "1.png", noise(1, (20, 20, 3)))
    with pytest.raises(LatentpilotError, match="--size"):
        import_frames(source, out, force=True)
    assert_array_equal(frames(out), [frame])
    assert sorted(out.parent.iterdir()) == [out, source]


def test_tub_follows_its_manifest(source, out):
    make_tub(source, 12, deleted=[0, 3, 4], per_catalog=1, extra=lambda index: {"_session_id": f"s{index // 9}"})
    result = import_frames(source, out)
    kept = [1, 2, 5, 6, 7, 8, 9, 10, 11]
    dataset = Dataset(out)
    assert (result.skipped, dataset.columns) == (0, ["action"])
    assert_array_equal(frames(out, "image"), [noise(index) for index in kept])
    assert_array_equal(dataset.column("action"), [(index / 10, 0.5) for index in kept])
    assert dataset.episode.tolist() == [0, 0, 1, 1, 1, 1, 2, 2, 2]


def test_tub_sensors_are_kept_and_unknown_values_are_nan(source, out):
    records = [
        {"imu/x": 1.5, "lidar": [1, 2], "tags": ["left"]},
        {"imu/x": float("nan"), "lidar": [3], "user/angle": None},
        {"lidar": [4, 5]},
    ]
    make_tub(source, 3, inputs={"imu/x": "double", "lidar": "list", "tags": "list"}, extra=records.__getitem__)
    import_frames(source, out)
    dataset = Dataset(out)
    assert sorted(dataset.columns) == ["action", "sensors/imu/x", "sensors/lidar"]
    assert_array_equal(dataset.column("sensors/imu/x"), [1.5, np.nan, np.nan])
    assert_array_equal(dataset.column("sensors/lidar"), [[1, 2], [np.nan, np.nan], [4, 5]])
    assert_array_equal(dataset.column("action")[1], [np.nan, 0.5])


def test_tub_after_a_power_cut(source, out):
    make_tub(source, 5)
    (source / "images/3.png").write_bytes(b"")
    catalog = source / "catalog_0.catalog"
    catalog.write_bytes(catalog.read_bytes()[:-20])
    result = import_frames(source, out)
    assert (result.frames, result.skipped_files) == (3, ("images/3.png", "catalog_0.catalog line 5"))


def test_stray_and_damaged_catalog_lines_leave_episodes_as_they_were(source, out):
    make_tub(source, 6, deleted=[3])
    catalog = source / "catalog_0.catalog"
    lines = catalog.read_text().splitlines()
    catalog.write_text("\n".join([lines[0], "# a note", *lines[1:3], lines[3][:-5], *lines[4:]]))
    assert import_frames(source, out).skipped == 2
    assert Dataset(out).episode.tolist() == [0, 0, 0, 1, 1]


def test_records_lost_with_an_emptied_catalog_are_reported(source, out, capsys):
    make_tub(source, 6, per_catalog=2)
    (source / "catalog_1.catalog").write_bytes(b"")
    assert import_frames(source, out).episodes == 2
    assert "lack 2 of the records" in capsys.readouterr().err


def test_tub_saved_on_windows(source, out):
    make_tub(source, 3)
    for path in (source / "manifest.json", source / "catalog_0.catalog"):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    result = import_frames(source, out)
    assert (result.frames, result.skipped) == (3, 0)


def test_each_tub_in_a_folder_is_an_episode(source, out):
    make_tub(source / "tub_10", 1)
    make_tub(source / "tub_9", 2)
    import_frames(source, out)
    assert Dataset(out).episode.tolist() == [0, 0, 1]


def test_broken_tubs_are_refused(source, out):
    save(source.parent / "private.png", noise(0))
    make_tub(source, 2, extra=lambda index: {"cam/image_array": "../../private.png"})
    refused(source, out, "outside the tub")
    make_tub(source, 2, deleted=[0, 1])
    refused(source, out, "deleted")
    make_tub(source, 2, per_catalog=1)
    (source / "catalog_1.catalog").unlink()
    refused(source, out, r"catalog_1\.catalog is missing")
    (source / "manifest.json").write_text("[]")
    refused(source, out, r"manifest\.json is not the five lines")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_archives_are_read_and_cleaned_up(source, out, tmp_path, monkeypatch, kind):
    make_tub(source / "tub", 3)
    packed = Path(shutil.make_archive(str(tmp_path / "packed"), kind, source))
    monkeypatch.setattr(tempfile, "tempdir", str(source))
    import_frames(packed, out)
    assert_array_equal(frames(out), [noise(index) for index in range(3)])
    packed.write_bytes(packed.read_bytes()[: packed.stat().st_size // 3])
    refused(packed, tmp_path / "other", "cannot be unpacked")
    assert list(source.iterdir()) == [source / "tub"]


@pytest.mark.parametrize("name", ["../escaped.png", "..\\escaped.png", "{source}/escaped.png"])
def test_an_archive_cannot_write_outside_its_folder(source, out, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tempfile, "tempdir", str(source))
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as packed:
        packed.writestr(name.format(source=source), b"x")
    refused(tmp_path / "packed.zip", out, "outside the archive")
    assert not any(source.iterdir())


def test_links_in_a_tar_are_not_followed(source, out):
    save(source / "0.png", noise(0))
    (source / "1.png").symlink_to(source / "0.png")
    packed = shutil.make_archive(str(source), "tar", source)
    assert import_frames(packed, out).skipped_files == ("1.png",)


def test_expansion_is_limited(source, out, monkeypatch):
    monkeypatch.setattr(archive, "ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile(source / "packed.zip", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("0.bmp", bytes(1 << 20))
    refused(source / "packed.zip", out, "unpacks to more than")


def test_torch_is_not_imported():
    code = "import sys; from latentpilot.data import import_frames; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_tub(out, tub_archive):
    result = import_frames(tub_archive, out)
    assert (result.frames, result.episodes, result.skipped) == (1000, 1, 0)
    with tarfile.open(tub_archive) as packed:
        last = packed.extractfile("tub/images/999_cam_image_array_.jpg")
        assert last is not None
        assert_array_equal(Dataset(out).frames([999])[0], np.array(Image.open(last)))
    assert Dataset(out).column("action")[999].tolist() == [0.4978868879799249, 0.7063577006975966]


@pytest.fixture
def in_processes(monkeypatch):
    """Small sources go the way of large ones."""
    monkeypatch.setattr(convert, "WORKERS_FROM", 0)
    monkeypatch.setattr(convert, "SHARD_ROWS", 4)
    monkeypatch.setattr(convert, "usable_cores", lambda: 2)


def test_worker_processes_keep_order_episodes_and_names(source, out, in_processes):
    make_tub(source, 22, deleted=[13])
    damaged = [4, 5, 6, 7, 8, 21]
    for index in damaged:
        (source / f"images/{index}.png").write_bytes(b"")
    result = import_frames(source, out)
    kept = [index for index in range(22) if index not in (13, *damaged)]
    assert result.skipped_files == tuple(f"images/{index}.png" for index in damaged)
    assert [path.name[:6] for path in out.iterdir()] == ["shard-"] * 4
    assert_array_equal(frames(out), [noise(index) for index in kept])
    assert_array_equal(Dataset(out).column("action")[:, 0], np.array(kept) / 10)
    assert Dataset(out).episode.tolist() == [index > 13 for index in kept]
    for index in (15, 19):
        save(source / f"images/{index}.png", noise(0, (20, 20, 3)))
    refused(source, out.with_name("other"), r"15\.png is 20x20")


def test_a_worker_that_dies_fails_the_import(source, out, monkeypatch, in_processes):
    make_tub(source, 40)
    before = set(psutil.Process().children())
    monkeypatch.setattr(
        Progress, "update", lambda *_: [each.kill() for each in {*psutil.Process().children()} - before]
    )
    refused(source, out, "a decoding process ended")
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("cores", [1, 2])
def test_ctrl_c_keeps_the_frames_so_far(source, out, monkeypatch, in_processes, cores):
    make_tub(source, 40)
    monkeypatch.setattr(convert, "usable_cores", lambda: cores)
    monkeypatch.setattr(convert, "_READ_AHEAD", 1)
    monkeypatch.setattr(Progress, "update", lambda *_: signal.raise_signal(signal.SIGINT))
    result = import_frames(source, out)
    assert result.interrupted and 0 < result.frames < 40
    assert_array_equal(frames(out), [noise(index) for index in range(result.frames)])
    assert not list(out.glob(".*"))


def test_jpegs_of_every_kind_match_pillows_own_reading(source, out):
    exif = Image.Exif()
    exif[0x0112] = 3
    kinds = [{}, {}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}, {"exif": exif}, {"optimize": True}]
    for index, options in enumerate(kinds):
        save(source / f"{index}.jpg", noise(index), **options)
    Image.fromarray(noise(8)).convert("CMYK").save(source / "8.jpg")
    save(source / "9.jpg", noise(9, (12, 16)))
    import_frames(source, out)
    expected = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in sorted(source.iterdir())]
    assert_array_equal(frames(out), np.array(expected))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_an_image_past_the_size_limit_is_refused_from_its_header(source, out, side):
    (source / "0.ppm").write_bytes(b"P6 %d %d 255 " % (side, side))
    refused(source, out, r"0\.ppm is .*over the limit of 8192")


def test_nesting_is_limited(source, out):
    save(source.joinpath(*"a" * 33, "0.png"), noise(0))
    refused(source, out, "nest more than 32")
    packed = shutil.make_archive(str(source.parent / "outer" / "inner"), "zip", source)
    refused(packed, out, "nest more than 32")
    refused(shutil.make_archive(str(source), "zip", source.parent / "outer"), out, "holds archives")


def test_a_recording_that_cannot_fit_on_the_disk_is_refused_at_once(source, out):
    make_tub(source, 2)
    manifest = source / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"current_index": 2', f'"current_index": {10**13}'))
    refused(source, out, r"frames needs .* GB .* free.* --every N")


def test_open_frames_joins_datasets_and_recordings_and_cleans_up(source, out, tmp_path, monkeypatch, capsys):
    make_tub(source, 3)
    import_frames(source, out)
    (source / "images/0.png").write_bytes(b"")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    with open_frames(out, source, source) as dataset:
        assert_array_equal(dataset.frames(slice(None)), [noise(index) for index in (0, 1, 2, 1, 2)])
        assert (str(dataset), dataset.episodes) == (f"{out}, {source}", 2)
    assert "images/0.png" in capsys.readouterr().err
    save(tmp_path / "photos/0.png", noise(0, (20, 20, 3)))
    with pytest.raises(LatentpilotError, match="photos has frames"), open_frames(out, tmp_path / "photos"):
        pass
    assert not any((tmp_path / "scratch").iterdir())
    refused(out, tmp_path / "again", "needs no import")
