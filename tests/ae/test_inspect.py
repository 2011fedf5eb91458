"""The verdict on encoders whose faults are known, and the command."""

import json
import shlex
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from latentpilot.ae import AeSettings, inspect_encoder, load_encoder, train_encoder
from latentpilot.ae.inspection import Explorer
from latentpilot.ae.inspection.widgets import _plot
from latentpilot.cli.commands import app
from latentpilot.data import Dataset, DatasetWriter, LatentpilotError
from latentpilot.data.spec import infer_spec

SIDE = 48
FLOOR = (30, 60, 90)


def court(rng, floor=FLOOR):
    """A fixed camera on a large paddle and a small ball."""
    frame = np.full((SIDE, SIDE, 3), floor, np.uint8)
    top, (y, x) = rng.integers(0, SIDE - 16), rng.integers((2, 14), SIDE - 4)
    frame[top : top + 16, 2:10] = (240, 140, 20)
    frame[y : y + 3, x : x + 3] = 255
    return frame, [top, y, x]


def landscape(rng, period=10):
    """A camera that pans over coloured waves."""
    at = rng.uniform(0, 2 * np.pi, 2)
    y, x = np.mgrid[:SIDE, :SIDE] / period + at[:, None, None]
    return (100 + 80 * np.stack([np.sin(y), np.sin(x), np.cos(x + y)], 2)).astype(np.uint8), at


def landscape_with_ball(rng):
    (frame, at), (y, x) = landscape(rng), rng.integers(2, SIDE - 6, 2)
    frame[y : y + 4, x : x + 4] = 255
    return frame, at


def record(folder, scene, frames=600, sensors=False, keys=("camera",)):
    rng = np.random.default_rng(0)
    first = scene(rng)[0]
    with DatasetWriter(folder, dict.fromkeys(keys, infer_spec(first.shape, first.dtype))) as writer:
        for index in range(frames):
            frame, state = scene(rng)
            values = {"sensors/state": state, "action": index % 2, "reward": state[0]} if sensors else {}
            writer.add(index // 50, dict.fromkeys(keys, frame), values)
    return folder


def train(dataset, steps):
    out = dataset.with_name(f"{dataset.name}-{steps}.safetensors")
    return train_encoder(Dataset(dataset), out, AeSettings(steps=steps, batch_size=16, latent_dim=16)).encoder


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    dataset = record(tmp_path_factory.mktemp("fixed") / "frames", court)
    return train(dataset, 400), dataset


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    dataset = record(tmp_path_factory.mktemp("moving") / "frames", landscape)
    return train(dataset, 150), dataset


@pytest.fixture(params=["fixed", "moving"])
def trained(request):
    return request.getfixturevalue(request.param)


def judged(*arguments, **options):
    result = inspect_encoder(*arguments, **options)
    return result.verdict, result.faults[:1]


def test_a_trained_encoder_is_good(trained):
    assert judged(*trained) == ("good", [])


def test_an_untrained_encoder_is_bad(trained):
    _, dataset = trained
    assert judged(train(dataset, 1), dataset, frames=200) == ("bad", ["untrained"])


def test_a_collapsed_encoder_is_bad(fixed):
    encoder = load_encoder(fixed[0])
    encoder.embed = lambda images: torch.zeros(len(images), encoder.latent_dim)
    assert judged(encoder, fixed[1], frames=200) == ("bad", ["collapsed"])


def test_an_encoder_for_another_scene_is_bad(fixed, moving, tmp_path):
    repainted = record(tmp_path / "frames", lambda rng: court(rng, (90, 120, 40)), 100)
    assert judged(fixed[0], repainted) == ("bad", ["other scene"])
    result = inspect_encoder(moving[0], repainted)
    assert (result.verdict, result.faults) == ("bad", ["other scene"])
    assert f"at {result.psnr:.1f} dB, where the mean image gives {result.mean_image_psnr:.1f} dB" in result.summary


def test_a_lost_ball_is_bad_though_psnr_is_high(fixed):
    encoder = load_encoder(fixed[0])
    embed, floor = encoder.embed, torch.tensor(FLOOR).view(3, 1, 1) / 255
    encoder.embed = lambda images: embed(torch.where(images.amin(1, keepdim=True) > 0.9, floor, images))
    result = inspect_encoder(encoder, fixed[1])
    assert result.psnr > result.mean_image_psnr + 3
    assert (result.verdict, result.faults[0]) == ("bad", "lost object")


def test_a_ball_lost_under_a_moving_camera_is_weak(moving, tmp_path):
    assert judged(moving[0], record(tmp_path / "frames", landscape_with_ball, 400)) == ("weak", ["lost object"])


def test_frozen_frames_are_blamed_on_the_camera(fixed, tmp_path):
    still = record(tmp_path / "frames", lambda _: court(np.random.default_rng(0)), 40)
    assert judged(fixed[0], still, tmp_path / "report.html") == ("bad", ["frozen frames"])


def test_sensors_are_read_but_do_not_sway_the_verdict(fixed, tmp_path):
    sensed = record(tmp_path / "frames", court, sensors=True)
    full, frames_alone = (inspect_encoder(fixed[0], dataset) for dataset in (sensed, fixed[1]))
    assert min(full.readings["reward"], full.readings["sensors/state[2]"]) > 0.8
    assert full.readings["action = 1"] < 0.2
    assert not frames_alone.readings
    assert (full.verdict, full.kept, full.layout) == (frames_alone.verdict, frames_alone.kept, frames_alone.layout)


def test_readings_are_the_same_at_any_scale_and_under_any_name(tmp_path):
    def readings(folder, scale, far, name):
        rng = np.random.default_rng(0)
        with DatasetWriter(tmp_path / folder, {"camera": infer_spec((SIDE, SIDE, 3), "uint8")}) as writer:
            for index in range(300):
                frame, (top, _, _) = court(rng)
                beams = [scale * top if top < 17 else far, scale if top < 17 else far]
                writer.add(index // 30, {"camera": frame}, {"reward": scale * top, f"sensors/{name}": beams})
        return inspect_encoder(lambda f: f[:, ::2, 5, 0], tmp_path / folder).readings

    plain = readings("plain", 1, 16.2, "lidar")
    assert list(plain) == ["reward", "sensors/lidar[0]", "sensors/lidar[1]"] and min(plain.values()) > 0.9
    for folder, scale, name in (("small", 1e-6, "<b> é.%"), ("large", 1e6, "terminal")):
        scaled = readings(folder, scale, np.inf, name)
        assert list(scaled) == [key.replace("lidar", name) for key in plain]
        assert list(scaled.values()) == pytest.approx(list(plain.values()), abs=0.02)


def test_advice_is_a_command_that_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    dataset = record(tmp_path / "my frames", court, 60, keys=("left", "right"))
    settings = AeSettings(steps=1, crop=(2, 0, 0, 0), size=(32, 40))
    train_encoder(Dataset(dataset), tmp_path / "it's.safetensors", settings)
    _, *words = shlex.split(inspect_encoder("~/it's.safetensors", "~/my frames", key="left").advice.splitlines()[-1])
    assert CliRunner().invoke(app, [*words, "--steps", "1"]).exit_code == 0
    old, new = (load_encoder(tmp_path / f"it's{end}.safetensors", "left") for end in ("", "-new"))
    assert new.spec == old.spec
    tune = ["--from", str(tmp_path / "it's.safetensors"), "--steps", "1", "--force"]
    assert CliRunner().invoke(app, [*words, *tune]).exit_code == 0


def test_the_timeline_names_every_line():
    figure = _plot(np.arange(2), {f"{dim} (x{dim})": [0, dim] for dim in range(64)})
    figure.draw_without_rendering()
    legend = figure.legends[0]
    assert len(legend.texts) == 64
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())


def test_encoders_with_no_decoder_get_a_verdict(fixed, tmp_path):
    encode, dataset = load_encoder(fixed[0]).encode, fixed[1]

    class PaddleOnly:
        def encode(self, frames):
            return torch.from_numpy(frames[:, :, 5, 0] > frames[:, :, 5, 2])

    assert judged(encode, dataset, tmp_path / "report.html") == ("good", [])
    assert "Nearest frames" in (tmp_path / "report.html").read_text("utf-8")
    assert judged(PaddleOnly(), dataset) == ("bad", ["lost object"])
    assert judged(lambda frames: np.ones((len(frames), 1)), dataset, tmp_path / "flat.html") == ("bad", ["collapsed"])


def test_raw_pixels_are_weak_because_light_moves_them(tmp_path):
    def dim(rng):
        frame, at = landscape(rng)
        return frame // 5 + 100, at

    dataset = record(tmp_path / "frames", dim, 300)
    assert judged(lambda f: f[:, ::16, ::16].reshape(len(f), -1), dataset) == ("weak", ["shifts with light"])


def test_dead_and_redundant_dimensions_are_named_for_a_depth_camera(tmp_path):
    dataset = record(tmp_path / "frames", lambda rng: (landscape(rng)[0][..., 0] / np.float32(50), 0), 100)
    result = inspect_encoder(lambda f: f[:, [0, 16, 0, 0], 0, 0] * [1, 1, 0, -2], dataset, tmp_path / "report.html")
    assert (result.dead, result.redundant, result.light) == ([2], [3], {})


def test_only_a_sample_of_a_large_dataset_is_read(tmp_path):
    blank = np.zeros((16, 16), np.uint8)
    dataset, seen = record(tmp_path / "frames", lambda _: (blank, 0), 10_000), []
    result = inspect_encoder(lambda frames: seen.append(len(frames)) or frames[:, 0, :, 0], dataset)
    assert result.frames == 4000
    assert sum(seen) < 4500


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (3, "is not an encoder"),
        (lambda frames: frames, r"must give \(\d+, latent_dim\)"),
        (lambda frames: np.full((len(frames), 2), np.nan), "NaN or infinite"),
        ("absent.safetensors", "does not exist"),
    ],
)
def test_what_is_no_encoder_is_refused(fixed, encoder, message):
    with pytest.raises(LatentpilotError, match=message):
        inspect_encoder(encoder, fixed[1])


def test_datasets_that_cannot_serve_are_refused(fixed, tmp_path):
    with pytest.raises(LatentpilotError, match="Record at least"):
        inspect_encoder(fixed[0], record(tmp_path / "short", court, 5))
    with pytest.raises(LatentpilotError, match="was trained on 48x48 RGB"):
        inspect_encoder(fixed[0], record(tmp_path / "small", lambda rng: (court(rng)[0][:32], [0]), 20))


def test_the_command(fixed, tmp_path):
    dataset, out = record(tmp_path / "frames", court, 200, keys=("left", "right")), tmp_path / "report.html"

    def run(*more):
        return CliRunner().invoke(app, ["inspect", str(fixed[0]), str(dataset), "--out", str(out), *more])

    assert "Name one of them" in run().stderr
    assert json.loads(run("--key", "left", "--json").stdout)["verdict"] == "good"
    refused = run("--key", "left")
    assert refused.exit_code == 1 and "--force" in refused.stderr
    assert "Verdict: good" in run("--key", "right", "--force").stdout
    assert "&quot;right&quot;" in out.read_text("utf-8")


def test_the_explorer_names_its_missing_extra(fixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(LatentpilotError, match=r'pip install "\.\[notebook\]"'):
        Explorer(*fixed)
