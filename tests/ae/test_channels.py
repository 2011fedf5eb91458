import numpy as np
import pytest
import torch

from latentpilot.ae import AeSettings, load_encoder, load_encoders, train_encoder
from latentpilot.ae.preprocess import Prepare, as_tensor
from latentpilot.ae.training.cameras import settle
from latentpilot.ae.training.corrupt import CORRUPTIONS, Corrupt
from latentpilot.ae.training.objectives import denoising_loss
from latentpilot.data import Dataset, DatasetWriter, LatentpilotError
from latentpilot.data.envs.examples.reach import spot
from latentpilot.data.spec import infer_spec

pytestmark = pytest.mark.usefixtures("one_thread")
PLACES = np.random.default_rng(0).uniform(-1, 1, (300, 2))
DOTS = np.array([spot(place, 32) for place in PLACES])[..., None]
HOLES = np.random.default_rng(1).random(DOTS.shape) < 0.1
GREY = (40 + 200 * DOTS).astype(np.uint8)
RGB = np.concatenate([GREY, GREY // 2, 255 - GREY], 3)
METRES = (2 - DOTS).astype(np.float32)


def dataset_of(folder, **cameras):
    with DatasetWriter(folder, {key: infer_spec(f.shape[1:], f.dtype) for key, f in cameras.items()}) as writer:
        for row in range(len(PLACES)):
            writer.add(row // 10, {key: frames[row] for key, frames in cameras.items()})
    return Dataset(folder)


def stacked(frames, count):
    return np.concatenate([np.roll(frames, shift, 0) for shift in range(count)], 3)


@pytest.mark.parametrize(
    ("frames", "kinds"),
    [
        (METRES, ["depth"]),
        (GREY / np.float32(255), ["colour"]),
        (METRES - 1.5, ["other"]),
        ((DOTS > 0.5).astype(np.float32), ["other"]),
        (np.concatenate([RGB / np.float32(255), METRES], 3), ["colour"] * 3 + ["depth"]),
        (stacked(GREY, 4), ["colour"] * 4),
        (stacked(RGB, 3), ["colour"] * 9),
        (stacked(METRES, 4), ["depth"] * 4),
        (stacked(METRES, 2), ["other"] * 2),
    ],
    ids=["depth", "float grey", "signed", "mask", "RGB-D", "grey stack", "RGB stack", "depth stack", "two channels"],
)
def test_channels_are_told_apart(tmp_path, frames, kinds):
    assert list(settle(dataset_of(tmp_path, image=frames), "image", None).kinds) == kinds


@pytest.mark.parametrize(
    ("depth", "missing"),
    [
        (METRES, np.nan),
        (METRES, np.inf),
        (METRES / 200 + 0.985, 0),
        ((1000 * METRES).astype(np.uint16), 0),
        ((1000 * METRES).astype(np.uint16), 65535),
    ],
    ids=["NaN", "inf", "z-buffer", "millimetres", "saturated"],
)
def test_depth_looks_the_same_in_any_unit_and_holes_do_not_bleed(tmp_path, depth, missing):
    frames = np.where(HOLES, missing, depth).astype(depth.dtype)
    spec = settle(dataset_of(tmp_path, image=frames), "image", None)
    images = Prepare(spec)(as_tensor(frames)).numpy().reshape(DOTS.shape)
    assert (images[HOLES] == 0).mean() > 0.99 and images[HOLES].max() < 0.045
    np.testing.assert_allclose(images[~HOLES], (1.1 - DOTS[~HOLES]) / 1.1, atol=0.01)
    small = Prepare(spec.viewed((0, 0, 0, 0), (16, 16)))
    assert (small(as_tensor(frames)) - small(as_tensor(depth))).abs().mean() < 0.005


def test_missing_depth_moves_neither_the_loss_nor_the_latent(tmp_path):
    dataset = dataset_of(tmp_path / "frames", image=np.where(HOLES, 0, METRES))
    encoder = load_encoder(train_encoder(dataset, tmp_path / "e", AeSettings(latent_dim=4, steps=150)).encoder)
    whole, holed = encoder.encode(METRES), encoder.encode(np.where(HOLES, 0, METRES))
    assert np.abs(whole - holed).mean() < 0.1 * np.abs(whole - whole[::-1]).mean()
    assert np.abs(encoder.decode(holed) - METRES)[HOLES].mean() < 0.03

    def loss_with(background):
        images, model = encoder.prepare(as_tensor(METRES[:8])), encoder.model
        images[..., :4, :4] = 0
        # What the decoder paints is a change from the background, so this moves only its error at the holes.
        with model.paint.register_forward_hook(
            lambda *call: call[2].index_put((torch.arange(8), *[torch.tensor(0)] * 3), background)
        ):
            torch.manual_seed(0)
            return denoising_loss(model, model.encode(images), images, model.background[None], torch.ones(()))

    assert loss_with(torch.tensor(0.0)) == loss_with(torch.tensor(9.0))


def test_an_object_in_front_of_no_reading_is_kept(tmp_path):
    frames = np.where(DOTS > 0.4, METRES, 0)
    trained = train_encoder(
        dataset_of(tmp_path / "frames", image=frames), tmp_path / "e", AeSettings(latent_dim=4, steps=150)
    )
    latents = np.c_[load_encoder(trained.encoder).encode(frames), np.ones(len(frames))]
    assert np.abs(latents @ np.linalg.lstsq(latents, PLACES)[0] - PLACES).mean() < 0.1


def test_light_leaves_depth_alone_and_depth_leaves_colour_alone(monkeypatch):
    monkeypatch.setattr("latentpilot.ae.training.corrupt.CORRUPTIONS", [entry for entry in CORRUPTIONS if entry[2]])
    images, results = torch.rand(16, 4, 16, 16), []
    for depth in (images[:, 3].clone(), torch.ones(16, 16, 16)):
        torch.manual_seed(0)
        images[:, 3] = depth
        results.append(Corrupt(["colour"] * 3 + ["depth"], 1.0)(images))
        assert torch.equal(results[-1][:, 3], depth)
    assert torch.equal(results[0][:, :3], results[1][:, :3]) and not torch.equal(results[0][:, :3], images[:, :3])


@pytest.mark.parametrize("shared", [False, True])
def test_cameras_have_an_encoder_each_or_share_one(tmp_path, shared):
    dataset = dataset_of(tmp_path / "frames", left=GREY, right=GREY[::-1])
    trained = train_encoder(dataset, tmp_path / "e", AeSettings(latent_dim=4, steps=3, shared=shared))
    left, right = (encoder.encode(GREY[:4]) for encoder in load_encoders(trained.encoder).values())
    assert np.array_equal(left, right) == shared
    assert trained.steps == (3 if shared else 6)


def test_unlike_cameras_cannot_share(tmp_path):
    with pytest.raises(LatentpilotError, match=r"ae\.shared needs cameras of one size"):
        train_encoder(dataset_of(tmp_path / "frames", a=GREY, b=RGB), tmp_path / "e", AeSettings(shared=True))
