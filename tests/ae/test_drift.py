import numpy as np
import pytest
import torch

from latentpilot import ae
from latentpilot.ae.drift import Drift
from latentpilot.ae.encoder import Encoder
from latentpilot.data import Dataset, LatentpilotError
from latentpilot.data.dataset.writer import DatasetWriter
from latentpilot.data.envs.examples import Reach
from latentpilot.data.spec import infer_spec

pytestmark = pytest.mark.usefixtures("one_thread")
SPEC = infer_spec((32, 32, 3), "uint8")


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
    wrong = Encoder(encoder.info, encoder.model, drift=Drift(SPEC, torch.zeros(3), torch.eye(3)))
    ae.save_encoders(tmp_path / "bad.safetensors", {"image": wrong})
    with pytest.raises(LatentpilotError, match="drift statistics"):
        ae.load_encoder(tmp_path / "bad.safetensors")
