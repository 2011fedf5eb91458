import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from latentpilot import ae
from latentpilot.ae.drift import Drift, Sketch
from latentpilot.ae.encoder import Encoder
from latentpilot.data import Dataset, LatentpilotError
from latentpilot.data.dataset.shard_writer import DatasetWriter
from latentpilot.data.envs.examples import Reach
from latentpilot.data.spec import infer_spec

pytestmark = pytest.mark.usefixtures("one_thread")
SPEC = infer_spec((32, 32, 3), "uint8")
ROOT = Path(__file__).parents[2]


def scenes(seeds):
    return np.stack([Reach().reset(seed=seed)[0] for seed in seeds])


def dataset(folder, frames):
    with DatasetWriter(folder, {"image": SPEC}) as writer:
        for frame in frames:
            writer.add(0, {"image": frame})
    return Dataset(folder)


def scores(encoder, frames):
    return encoder.drift(encoder.prepare(torch.from_numpy(frames))).numpy()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    trained = ae.train_encoder(
        dataset(folder / "frames", scenes(range(400))), folder / "e.safetensors", ae.AeSettings(steps=2), device="cpu"
    )
    return ae.load_encoder(trained.encoder)


def test_training_calibrates_a_score_that_fires_only_on_strange_frames(encoder):
    fresh = scenes(range(1000, 1300))
    assert (scores(encoder, fresh) > 1).mean() < 0.02
    for strange in (fresh * 0, 255 - fresh, fresh[..., ::-1].copy()):
        assert (scores(encoder, strange) > 1).mean() > 0.95


def test_the_threshold_comes_from_frames_that_the_fit_never_saw():
    # With few frames for their size, those in a fit look far nearer than new ones.
    sketches = torch.randn(1100, 64, generator=torch.Generator().manual_seed(0))
    drift = Drift.fit(SPEC, sketches[:100], torch.arange(100) // 20)
    assert (((sketches[100:] - drift.centre) @ drift.axes).norm(dim=1) > 1).float().mean() < 0.02


def test_a_still_camera_may_be_noisy(encoder, tmp_path):
    still = scenes([0, 0])
    calibrated = ae.calibrate_drift(encoder, dataset(tmp_path, still))
    noisy = still + np.random.default_rng(0).integers(0, 3, still.shape, np.uint8)
    assert scores(calibrated, noisy).max() < 1 < scores(calibrated, still * 0).min()


def test_a_file_without_a_score_opens_and_a_damaged_one_is_refused(encoder, tmp_path):
    ae.save_encoders(tmp_path / "old.safetensors", {"image": Encoder(encoder.info, encoder.model)})
    assert ae.load_encoder(tmp_path / "old.safetensors").drift is None
    for centre, axes in ((torch.zeros(3), torch.eye(3)), (torch.full((64,), torch.nan), torch.eye(64))):
        wrong = Encoder(encoder.info, encoder.model)
        wrong.drift = Drift(SPEC, centre, axes)
        ae.save_encoders(tmp_path / "bad.safetensors", {"image": wrong})
        with pytest.raises(LatentpilotError, match="drift statistics"):
            ae.load_encoder(tmp_path / "bad.safetensors")


def lit(frames, gain):
    return (frames * gain).clip(0, 255).astype(frames.dtype)


@pytest.mark.parametrize("scene", ["tub", "still", "Pendulum-v1", "Pusher-v5"])
def test_light_is_no_drift_and_faults_still_are(scene, request):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "drift.py"))
    if scene == "tub":
        images = benchmark["tub"](request.getfixturevalue("tub_archive"))
    else:
        images = benchmark["still"]() if scene == "still" else benchmark["played"](scene)
    shares = benchmark["fired"](images)
    assert [shares.pop(name)[0] for name in ("unchanged", "30% darker", "30% brighter")] == [0, 0, 0]
    assert max(shares.pop(name)[0] for name in ("brightness", "colour", "shadow")) <= 0.1
    assert all(found == 1 for name, (found, _) in shares.items() if name.startswith(("covered", "another")))
    assert all(found >= strictly - 0.1 for found, strictly in shares.values())


def test_only_an_encoder_that_learned_to_ignore_light_is_excused_it(encoder, tmp_path):
    fresh = scenes(range(1000, 1200))
    plain = replace(encoder.info, statistics=replace(encoder.info.statistics, ignores_light=False))
    ae.save_encoders(tmp_path / "e.safetensors", {"image": Encoder(plain, encoder.model, drift=encoder.drift)})
    outside = ae.calibrate_drift(ae.module_encoder(torch.nn.Flatten(), fresh[0]), dataset(tmp_path / "frames", fresh))
    for frames in (lit(fresh, 0.7), lit(fresh, 1.3)):
        assert (scores(encoder, frames) > 1).mean() <= 0.02
        assert scores(ae.load_encoder(tmp_path / "e.safetensors"), frames).min() > 1
        assert scores(outside, frames).min() > 1


def test_an_encoder_whose_header_predates_the_field_ignores_light():
    sample = ROOT / "tests" / "samples" / "format1"
    old = ae.calibrate_drift(ae.load_encoder(sample / "encoder.safetensors"), Dataset(sample / "dataset"))
    frames = np.load(sample / "expected.npz")["frames"]
    assert max(scores(old, lit(frames, gain)).max() for gain in (0.7, 1.0, 1.3)) < 1 < scores(old, frames * 0).min()


def test_training_without_corruptions_gives_the_strict_score(tmp_path):
    frames, settings = scenes(range(100)), ae.AeSettings(steps=1, corruption=0)
    trained = ae.train_encoder(dataset(tmp_path / "frames", frames), tmp_path / "e.safetensors", settings, device="cpu")
    assert scores(ae.load_encoder(trained.encoder), lit(frames, 0.7)).min() > 1


def test_depth_is_not_light():
    images = torch.rand(4, 4, 4, generator=torch.Generator().manual_seed(0)).repeat_interleave(8, 1)
    images = 0.1 + 0.6 * images.repeat(1, 1, 8)[None]
    spec = replace(infer_spec((32, 32, 4), "uint8"), kinds=("colour", "colour", "colour", "depth"))
    strict = Drift.fit(spec, Sketch(spec)(images), torch.zeros(1))
    drift = Drift(spec, strict.centre, strict.axes, ignores_light=True)
    darker, nearer = (images * torch.tensor(gains).view(4, 1, 1) for gains in ([0.7, 0.7, 0.7, 1], [1, 1, 1, 0.7]))
    assert drift(darker) < 1 < drift(nearer)
