"""Each outside encoder against its own library, or a plain computation."""

import base64
import copy
import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import stable_baselines3 as sb3
import torch
import torch.nn.functional as F
import transformers
from gymnasium import spaces
from PIL import Image
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from latentpilot import control
from latentpilot.ae import inspect_encoder, load_encoder, module_encoder, save_encoders
from latentpilot.ae.outside.onnx_graph import OnnxGraph
from latentpilot.ae.outside.standardise import standardise, standardise_on
from latentpilot.ae.store import encoders_for
from latentpilot.data import Dataset, DatasetWriter, EnvPool, LatentpilotError, Recipe
from latentpilot.data.system.budget import Budget

RGB = spaces.Box(0, 255, (40, 48, 3), np.uint8)
QUICK = {"workers": 1, "agent.evaluations": 1, "agent.eval_episodes": 1}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def model_for(algo, space=RGB, policy="CnnPolicy", **options):
    env = gym.Env()
    env.observation_space = space
    env.action_space = spaces.Box(-1, 1, (1,)) if algo in ("SAC", "TD3") else spaces.Discrete(2)
    small = {} if algo in ("PPO", "A2C") else {"buffer_size": 1}
    return getattr(sb3, algo)(policy, env, policy_kwargs=options, device="cpu", **small)


def own_features(model, owner, extractor, observations):
    network = model.policy.get_submodule(owner)
    tensor = model.policy.obs_to_tensor(observations)[0]
    with torch.no_grad():
        return sb3.common.policies.BaseModel.extract_features(network, tensor, getattr(network, extractor)).numpy()


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member, content in (members | {name: change(members[name])}).items():
            archive.writestr(member, content)


def reloaded(encoder, folder):
    save_encoders(folder / "saved.safetensors", {"image": copy.deepcopy(encoder)})
    return load_encoder(folder / "saved.safetensors")


@pytest.fixture
def zip_path(tmp_path):
    model_for("PPO").save(tmp_path / "ppo.zip")
    return tmp_path / "ppo.zip"


@pytest.mark.parametrize(
    ("algo", "owner", "space", "options"),
    [
        ("PPO", "", RGB, {}),
        ("PPO", "", RGB, {"share_features_extractor": False}),
        ("PPO", "", RGB, {"normalize_images": False}),
        ("PPO", "", spaces.Box(-3, 3, (2, 40, 48)), {"normalize_images": False}),
        ("A2C", "", RGB, {"features_extractor_kwargs": {"features_dim": 24}, "activation_fn": nn.ELU}),
        ("DQN", "q_net", spaces.Box(0, 255, (4, 40, 48), np.uint8), {}),
        ("SAC", "actor", RGB, {}),
        ("TD3", "actor", RGB, {}),
    ],
)
def test_a_zip_gives_the_models_own_features(tmp_path, algo, owner, space, options):
    model = model_for(algo, space, **options)
    # Target networks start as copies, which would hide reading the wrong one.
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.mul_(1 + 0.1 * torch.randn_like(weight))
    model.save(tmp_path / "model.zip")
    frames = np.stack([space.sample() for _ in range(3)])
    expected = own_features(model, owner, "features_extractor" if owner else "pi_features_extractor", frames)
    encoder = load_encoder(tmp_path / "model.zip")
    for each in (encoder, reloaded(encoder, tmp_path)):
        np.testing.assert_allclose(each.encode(frames), expected, atol=1e-4 * max(1, expected.max() / 10))
    assert encoder.keypoints == 0
    with pytest.raises(LatentpilotError, match="has no decoder"):
        encoder.decode(expected)


def test_a_multi_input_zip_gives_an_encoder_for_each_camera(tmp_path):
    space = spaces.Dict({"top": RGB, "joints": spaces.Box(0, 1, (2,)), "wrist": spaces.Box(0, 255, (36, 36, 1), "u1")})
    model = model_for("PPO", space, "MultiInputPolicy")
    model.save(tmp_path / "model.zip")
    batch = {key: part.sample()[None] for key, part in space.items()}
    ours = [load_encoder(tmp_path / "model.zip", key).encode(batch[key]) for key in ("top", "wrist")]
    expected = own_features(model, "", "features_extractor", batch)
    np.testing.assert_allclose(np.hstack([batch["joints"], *ours]), expected, atol=1e-4)


class Bomb:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def saved_bytes(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def test_an_old_gym_zip_loads_and_none_of_its_pickles_is_opened(zip_path, tmp_path):
    def age(text):
        data = json.loads(text)
        space = data["observation_space"]
        space[":type:"], space["shape"] = "<class 'gym.spaces.box.Box'>", space.pop("_shape")
        for value in data.values():
            if isinstance(value, dict) and ":serialized:" in value:
                value[":serialized:"] = base64.b64encode(pickle.dumps(Bomb(tmp_path / "ran"))).decode()
        return json.dumps(data)

    def one_extractor(content):
        weights = torch.load(io.BytesIO(content), weights_only=True)
        return saved_bytes({name: weight for name, weight in weights.items() if not name.startswith(("pi_", "vf_"))})

    expected = load_encoder(zip_path).encode(noise(2, 40, 48, 3))
    rewrite(zip_path, "data", age)
    rewrite(zip_path, "policy.pth", one_extractor)
    np.testing.assert_array_equal(load_encoder(zip_path).encode(noise(2, 40, 48, 3)), expected)
    assert not (tmp_path / "ran").exists()


def test_weights_that_hold_code_do_not_run_it(zip_path, tmp_path):
    bomb = {"state_dict": Bomb(tmp_path / "ran")}
    rewrite(zip_path, "policy.pth", lambda _: saved_bytes(bomb))
    (tmp_path / "torch.pkl").write_bytes(saved_bytes(bomb))
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(bomb, 2))
    for name in ("ppo.zip", "torch.pkl", "plain.pkl"):
        with pytest.raises(LatentpilotError, match="could run code"):
            load_encoder(tmp_path / name)
    assert not (tmp_path / "ran").exists()


class OwnExtractor(NatureCNN):
    pass


def test_a_zip_whose_network_is_unknown_is_refused(tmp_path):
    model_for("PPO", features_extractor_class=OwnExtractor).save(tmp_path / "own.zip")
    model_for("PPO", policy="MlpPolicy").save(tmp_path / "mlp.zip")
    for name, message in (("own.zip", "OwnExtractor.*module_encoder"), ("mlp.zip", "holds no CNN")):
        with pytest.raises(LatentpilotError, match=message):
            load_encoder(tmp_path / name)


@pytest.mark.parametrize(
    ("member", "change"),
    [
        ("data", lambda _: b"[]"),
        ("data", lambda text: text[:100]),
        ("data", lambda text: text.replace(b" 48\n", b" 4800000\n")),
        ("data", lambda _: bytes(201 << 20)),
        ("policy.pth", lambda content: content[:1000]),
        ("policy.pth", lambda _: saved_bytes([1])),
    ],
)
def test_a_damaged_zip_gives_one_message(zip_path, member, change):
    rewrite(zip_path, member, change)
    with pytest.raises(LatentpilotError, match=r"ppo\.zip is (damaged|not a Stable)"):
        load_encoder(zip_path)


def test_files_of_another_kind_give_one_message(zip_path, donkey, tmp_path):
    real = zip_path.read_bytes(), donkey.read_bytes()
    for name, other in (("x.zip", real[1]), ("x.pkl", real[0])):
        for content in (b"", b"some text", other, *(whole[: len(whole) // 2] for whole in real), saved_bytes({})):
            (tmp_path / name).write_bytes(content)
            with pytest.raises(LatentpilotError, match=f"{name} is (damaged|not a)"):
                load_encoder(tmp_path / name)
        with pytest.raises(LatentpilotError, match="does not exist"):
            load_encoder(tmp_path / "absent" / name)


@pytest.fixture(scope="module")
def donkey(tmp_path_factory):
    torch.manual_seed(0)
    layers = {"encode_linear": nn.Linear(3072, 8), "decode_linear": nn.Linear(8, 3072)}
    for index, sizes in enumerate([(3, 16), (16, 32), (32, 64), (64, 128)]):
        layers[f"encoder.{2 * index}"] = nn.Conv2d(*sizes, 4)
    for index, sizes in enumerate([(128, 64, 4), (64, 32, 4), (32, 16, 5), (16, 3, 4)]):
        layers[f"decoder.{2 * index}"] = nn.ConvTranspose2d(*sizes)
    weights = {f"{name}.{part}": 2 * w for name, layer in layers.items() for part, w in layer.state_dict().items()}
    data = {"z_size": 8, "learning_rate": 1e-4, "input_dimension": (80, 160, 3), "normalization_mode": "rl"}
    path = tmp_path_factory.mktemp("donkey") / "ae-8.pkl"
    torch.save({"state_dict": weights, "data": data}, path)
    return path


def test_a_pkl_matches_a_plain_computation(donkey, tmp_path):
    weights, frames = torch.load(donkey, weights_only=True)["state_dict"], noise(3, 120, 160, 3)

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    values = torch.tensor(frames[:, 40:, :, ::-1] / 255).float().permute(0, 3, 1, 2)
    for index in (0, 2, 4, 6):
        values = F.conv2d(values, *layer(f"encoder.{index}"), 2).relu()
    latents = F.linear(values.flatten(1), *layer("encode_linear"))
    values = F.linear(latents, *layer("decode_linear")).view(-1, 128, 3, 8)
    for index in (0, 2, 4, 6):
        values = F.conv_transpose2d(values.relu() if index else values, *layer(f"decoder.{index}"), 2)
    images = 255 * values.sigmoid().permute(0, 2, 3, 1).numpy()[..., ::-1]
    encoder = load_encoder(donkey)
    for each in (encoder, reloaded(encoder, tmp_path)):
        np.testing.assert_allclose(each.encode(frames), latents, atol=1e-4)
        np.testing.assert_allclose(each.decode(latents), images, atol=0.51)


def test_a_pkl_with_unknown_preprocessing_is_refused(donkey, tmp_path):
    saved = torch.load(donkey, weights_only=True)
    saved["data"]["normalization_mode"] = "tf"
    torch.save(saved, tmp_path / "other.pkl")
    with pytest.raises(LatentpilotError, match="does not say how a frame becomes one"):
        load_encoder(tmp_path / "other.pkl")


@pytest.fixture(scope="module")
def road(tmp_path_factory):
    """An env with the DonkeyCar's camera."""
    path = tmp_path_factory.mktemp("road") / "road.py"
    path.write_text(
        "from gymnasium.wrappers import ResizeObservation\n"
        "from latentpilot.data.envs.examples import Reach\n"
        "def Road():\n"
        "    return ResizeObservation(Reach(discrete=True), (120, 160))\n"
    )
    return f"{path}:Road"


def test_a_pkl_drives_an_agent_that_outlives_it(donkey, road, tmp_path):
    source = tmp_path / "ae.pkl"
    source.write_bytes(donkey.read_bytes())
    trained = control.train_agent(road, source, tmp_path / "agent", steps=400, settings=QUICK | {"ppo.rollout": 128})
    assert 390 < trained.env_steps <= 400
    source.unlink()
    frames = control.collect(road, tmp_path / "frames", frames=120, agent=trained.agent, settings=QUICK).dataset
    images = Dataset(frames).frames(np.arange(120))
    own, standardised = load_encoder(donkey), load_encoder(trained.agent / "encoder.safetensors")
    assert own.encode(images).std(0).max() < 0.2 < standardised.encode(images).std(0).mean() < 5
    np.testing.assert_allclose(standardised.decode(standardised.encode(images)), own.decode(own.encode(images)), atol=1)

    inspection = inspect_encoder(donkey, frames, tmp_path / "report.html", frames=48)
    page = inspection.report.read_text()
    assert "Reconstructions" in page and "There is no decoder" not in page and "held-out frames it reached" not in page
    with pytest.raises(LatentpilotError, match="cannot be fine-tuned"):
        control.train_ae(frames, tmp_path / "tuned.safetensors", start=donkey, steps=1)


def small_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh())


def test_a_module_is_frozen_and_its_agent_needs_no_code(reach, tmp_path):
    module, frames = small_module(), noise(5, 32, 32, 3)
    encoder = module_encoder(module, frames[0]).train()
    assert module.training and all(weight.requires_grad for weight in module.parameters())
    expected = module.eval()(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255).flatten(1).detach().numpy()
    np.testing.assert_allclose(encoder.encode(frames), expected, atol=1e-6)

    result = control.run(reach, tmp_path, encoder=encoder, algo="ppo", steps=200, settings=QUICK)
    assert result.env_steps == 200 and result.mean_return < 0
    stored = load_encoder(result.agent / "encoder.safetensors")
    for each in (stored, reloaded(stored, tmp_path)):
        assert not list(each.parameters())
        np.testing.assert_allclose(each.encode(frames) * each.std.numpy() + each.mean.numpy(), expected, atol=1e-5)


class Branching(nn.Module):
    def forward(self, images):
        return images if images.sum() > 0 else -images


def test_a_module_that_cannot_serve_is_refused(tmp_path):
    frame = noise(32, 32, 3)
    with pytest.raises(LatentpilotError, match=r"fails on float32 images of shape \(2, 3, 32, 32\)"):
        module_encoder(nn.Linear(5, 5), frame)
    with pytest.raises(LatentpilotError, match="a row for each image"):
        module_encoder(nn.Flatten(0), frame)
    with pytest.raises(LatentpilotError, match="module_encoder"):
        control.train_agent("CartPole-v1", small_module(), tmp_path / "agent")
    with pytest.raises(LatentpilotError, match="cannot be saved"):
        reloaded(module_encoder(Branching(), frame), tmp_path)


def test_a_module_gets_other_dtypes_as_they_are():
    frames = 20 * noise(2, 24, 24).astype(np.uint16)
    np.testing.assert_array_equal(module_encoder(nn.Identity(), frames[0]).encode(frames), frames.reshape(2, -1))


def test_a_graph_may_not_reach_outside_itself():
    weight = onnx.TensorProto(name="weight", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="weights.bin")
    graphs = {
        "another file": onnx.helper.make_graph(
            [onnx.helper.make_node("Constant", [], ["x"], value=weight)], "", [], []
        ),
        "operators from mine": onnx.helper.make_graph(
            [onnx.helper.make_node("Run", [], [], domain="mine")], "", [], []
        ),
    }
    for message, graph in graphs.items():
        with pytest.raises(LatentpilotError, match=message):
            OnnxGraph(onnx.helper.make_model(graph).SerializeToString(), "a file")
    with pytest.raises(LatentpilotError, match="cannot be used"):
        OnnxGraph(b"not a graph", "a file")


def test_cameras_that_share_a_network_share_its_statistics(tmp_path):
    (tmp_path / "two.py").write_text(
        "from gymnasium import spaces, wrappers\n"
        "from latentpilot.data.envs.examples import Reach\n"
        "def Two():\n"
        "    space = spaces.Dict(a=Reach().observation_space, b=Reach().observation_space)\n"
        "    return wrappers.TransformObservation(Reach(), lambda image: {'a': image, 'b': 255 - image}, space)\n"
    )
    frames = noise(2, 32, 32, 3)
    with EnvPool(Recipe(f"{tmp_path / 'two.py'}:Two"), 1) as pool:
        given = encoders_for(pool.schema.cameras, module_encoder(small_module(), frames[0]), "Two")
        first, second = standardise(given, pool, 0, Budget(1000)).values()
        assert pool.env_steps == 50
    np.testing.assert_array_equal(first.encode(frames), second.encode(frames))
    assert not np.allclose(first.encode(frames), given["a"].encode(frames))


def test_a_dataset_standardises_features_too(tmp_path):
    # Each episode is one still picture, so any motion would come from a pair that spans two episodes.
    frames = noise(300, 32, 32, 3).repeat(5, 0)
    given = module_encoder(nn.Sequential(nn.AvgPool2d(16), nn.Flatten()), frames[0])
    with DatasetWriter(tmp_path, {"front": given.spec}) as writer:
        for index, frame in enumerate(frames):
            writer.add(index // 5, {"front": frame})
    measured = standardise_on({"image": given}, Dataset(tmp_path), {"image": "front"})["image"]
    latents = measured.encode(frames)
    assert abs(latents.mean(0)).max() < 0.1 and abs(latents.std(0) - 1).max() < 0.1
    assert set(measured.info.statistics.motion) == {1}
    assert standardise_on({"image": measured}, Dataset(tmp_path), {"image": "front"})["image"] is measured


def test_doctor_judges_an_outside_encoder_by_its_features(reach):
    blind = module_encoder(nn.Threshold(2, 0), noise(32, 32, 3))
    assert [fault.kind for fault in control.doctor(reach, blind).faults] == ["features"]


def test_dinov2_matches_its_own_processor_and_model():
    name = "facebook/dinov2-small"
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        model = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    encoder = load_encoder(f"hf:{name}")
    for frames in (noise(1, 120, 160, 3), noise(1, 64, 64), noise(1, 500, 333, 3)):
        with torch.no_grad():
            expected = model(**processor(images=Image.fromarray(frames[0]), return_tensors="pt")).pooler_output
        # A few pixels round to the other level. The features have a spread of 2.4.
        np.testing.assert_allclose(encoder.encode(frames), expected, atol=0.01)


@pytest.fixture
def tiny_vit(tmp_path):
    """As ViT is published: a classifier, with no weights for the pooler."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=48, **sizes)).eval()
    model.save_pretrained(tmp_path / "vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 48, "width": 48}}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps(processor))
    return tmp_path / "vit", model


def test_a_hub_model_drives_an_agent_that_outlives_it(tiny_vit, reach, tmp_path):
    (folder, model), frames = tiny_vit, noise(2, 32, 32, 3)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images=list(frames), return_tensors="pt")
    expected = model.vit(**inputs).last_hidden_state[:, 0].detach()
    trained = control.train_agent(reach, f"hf:{folder}", tmp_path / "agent", algo="ppo", steps=100, settings=QUICK)
    folder.rename(tmp_path / "gone")
    stored = control.load_agent(trained.agent).policy_input.encoders["image"]
    np.testing.assert_allclose(stored(torch.from_numpy(frames)) * stored.std + stored.mean, expected, atol=0.01)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("preprocessor_config.json", {"rescale_factor": 0.01}, "does more than resize"),
        ("config.json", {"num_hidden_layers": 2}, "features would be random"),
        ("config.json", {"model_type": "mine", "auto_map": {"AutoConfig": "mine.C", "AutoModel": "mine.M"}}, "no code"),
    ],
)
def test_a_hub_model_that_needs_guessing_or_code_is_refused(tiny_vit, file, change, message):
    folder = tiny_vit[0]
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(LatentpilotError, match=message):
        load_encoder(f"hf:{folder}")
    assert not (folder / "ran").exists()
