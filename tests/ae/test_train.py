import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from latentpilot import control
from latentpilot.ae import AeSettings, load_encoder, train_encoder
from latentpilot.ae.inspection.lighting import LIGHTS
from latentpilot.ae.inspection.probe import probe
from latentpilot.ae.preprocess import as_tensor
from latentpilot.ae.training.corrupt import Corrupt
from latentpilot.ae.training.loader import hold_out
from latentpilot.ae.training.refresh import refresh
from latentpilot.data import Dataset, DatasetWriter, LatentpilotError, import_frames
from latentpilot.data.envs.examples import Reach
from latentpilot.data.spec import infer_spec
from latentpilot.data.system.budget import Budget


def dataset_of(folder, frames):
    with DatasetWriter(folder, {"image": infer_spec(frames.shape[1:], frames.dtype)}) as writer:
        for frame in frames:
            writer.add(0, {"image": frame})
    return Dataset(folder)


def fresh_scenes(count):
    env = Reach()
    frames, places = zip(*((env.reset(seed=seed)[0], [*env.hand, *env.target]) for seed in range(count)), strict=True)
    return np.array(frames), np.array(places)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=30), st.floats(0, 1))
def test_validation_is_whole_episodes_or_one_block(lengths, share):
    episode = np.repeat(np.arange(len(lengths) + 1), [*lengths, 1])
    train, held = hold_out(episode, share, np.random.default_rng(0))
    assert len(train) and len(held)
    assert sorted([*train, *held]) == list(range(len(episode)))
    assert not set(episode[train]) & set(episode[held]) or held[-1] - held[0] + 1 == len(held)


def test_a_fixed_camera_gets_keypoints_that_keep_both_objects(reach_run):
    encoder, (frames, places) = load_encoder(reach_run.encoder), fresh_scenes(800)
    assert encoder.info.architecture.keypoints == 5
    assert probe(encoder.encode(frames), places, np.arange(800) >= 600).min() > 0.95


def test_it_denoises(reach_run):
    torch.manual_seed(0)
    encoder = load_encoder(reach_run.encoder)
    clean = encoder.prepare(as_tensor(fresh_scenes(100)[0]))
    corrupted = Corrupt(encoder.spec.kinds, 1.0)(clean)
    error = (encoder.rebuild(encoder.embed(corrupted)) - clean).square().mean()
    assert error < 0.3 * min((corrupted - clean).square().mean(), clean.var(0).mean())
    assert Image.open(reach_run.picture).height > 3 * 32


def test_real_frames_are_learned_and_corruptions_steady_them_under_new_light(tmp_path, tub_archive):
    dataset = Dataset(import_frames(tub_archive, tmp_path / "tub", size=(48, 64)).dataset)
    frames, moves = dataset.frames(range(950, 1000)), []
    for corruption in (1.0, 0.0):
        result = train_encoder(dataset, tmp_path / str(corruption), AeSettings(steps=400, corruption=corruption))
        encoder = load_encoder(result.encoder)
        assert encoder.info.architecture.keypoints == 0
        assert result.val_psnr > result.mean_image_psnr + 2
        lit = [(light(frames / 255) * 255).round().astype(np.uint8) for light in LIGHTS.values()]
        moves.append(np.mean([np.abs(encoder.encode(changed) - encoder.encode(frames)) for changed in lit]))
    assert moves[0] < 0.5 * moves[1]


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "seen"),
    [
        ((17, 43, 3), "uint8", {}, (17, 43, 3)),
        ((3, 30, 20), "uint8", {"crop": (1, 2, 3, 4)}, (27, 13, 3)),
        ((300, 200), "uint16", {}, (96, 64, 1)),
        ((20, 20, 2), "float32", {"size": (9, 33), "keypoints": 2}, (9, 33, 2)),
    ],
)
def test_any_frames_come_back_in_their_own_units(tmp_path, shape, dtype, options, seen):
    frames = np.random.default_rng(0).uniform(100, 120, (12, *shape)).astype(dtype)
    dataset = dataset_of(tmp_path / "frames", frames)
    encoder = load_encoder(train_encoder(dataset, tmp_path / "e", AeSettings(steps=3, latent_dim=7, **options)).encoder)
    latents = encoder.encode(frames)
    assert (latents.shape, latents.dtype) == ((12, 7), np.float32)
    np.testing.assert_allclose(encoder.encode(dataset.frames(range(12))), latents, atol=1e-4)
    np.testing.assert_allclose(encoder.encode(frames[::-1])[::-1], latents, atol=1e-4)
    images = encoder.decode(latents)
    assert (images.shape[1:], images.dtype) == (seen, dtype)
    assert images.mean() == pytest.approx(110, abs=2)


def test_a_dataset_larger_than_the_cache_trains_the_same_encoder(tmp_path, reach_run):
    dataset, files = Dataset(reach_run.dataset), []
    for cache_mb in (0, 1, 600):
        options = AeSettings(steps=15, cache_mb=cache_mb)
        encoder = load_encoder(train_encoder(dataset, tmp_path / str(cache_mb), options, device="cpu").encoder)
        files.append(encoder.encode(dataset.frames(range(20))))
    assert np.array_equal(files[0], files[1]) and np.array_equal(files[0], files[2])


def test_training_and_refreshing_leave_the_callers_generator_alone(tmp_path):
    frames, options = fresh_scenes(40)[0], AeSettings(steps=2, width=4)
    dataset, before = dataset_of(tmp_path / "frames", frames), torch.get_rng_state()
    encoder = load_encoder(train_encoder(dataset, tmp_path / "e", options).encoder)
    shrunk = encoder.prepare.shrink(as_tensor(frames))
    refresh(encoder, shrunk, shrunk, options, Budget(2), 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_force_replaces_the_picture_of_frames_that_are_lower_than_its_labels(tmp_path):
    dataset = dataset_of(tmp_path / "frames", np.random.default_rng(0).integers(0, 255, (4, 8, 128, 3), np.uint8))
    for _ in range(2):
        assert train_encoder(dataset, tmp_path / "e", AeSettings(steps=1, width=4), force=True).picture.exists()


def test_fine_tuning_starts_from_the_given_encoder(tmp_path, reach_run):
    tuned = control.train_ae(reach_run.dataset, tmp_path / "tuned", start=reach_run.encoder, steps=30)
    fresh = control.train_ae(reach_run.dataset, tmp_path / "fresh", steps=30)
    assert tuned.val_psnr > fresh.val_psnr + 3
    assert load_encoder(tuned.encoder).latent_dim == 12


def test_fine_tuning_refuses_another_shape(tmp_path, reach_run):
    with pytest.raises(LatentpilotError, match="latent_dim"):
        control.train_ae(reach_run.dataset, tmp_path / "e", start=reach_run.encoder, settings={"ae.latent_dim": 20})


def test_a_header_that_contradicts_itself_is_refused(tmp_path):
    path = train_encoder(
        dataset_of(tmp_path / "frames", fresh_scenes(4)[0]), tmp_path / "e", AeSettings(steps=1)
    ).encoder
    for change in ({"low": []}, {"kinds": ["colour"]}, {"shape": [32, 32]}, {"dtype": "banana"}):
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["latentpilot"])
        header["encoders"]["image"]["spec"] |= change
        save_file(load_file(path), tmp_path / "changed", {"latentpilot": json.dumps(header)})
        with pytest.raises(LatentpilotError, match="damaged"):
            load_encoder(tmp_path / "changed")


def test_files_that_are_no_encoder_are_refused(tmp_path, reach_run):
    (tmp_path / "cut").write_bytes(reach_run.encoder.read_bytes()[:5000])
    torch.save({}, tmp_path / "pickle")
    save_file({"x": torch.zeros(1)}, tmp_path / "other")
    shutil.copy(reach_run.agent / "policy.safetensors", tmp_path / "policy")
    cases = {"cut": "damaged", "pickle": "damaged", "other": "not a latentpilot", "policy": "policy", "no": "not exist"}
    for name, message in cases.items():
        with pytest.raises(LatentpilotError, match=message):
            load_encoder(tmp_path / name)
