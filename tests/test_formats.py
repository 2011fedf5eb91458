"""Every sample in tests/samples must open in every later version, and every damaged file must say what is wrong."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_docs import run_page

from latentpilot import control
from latentpilot.ae import calibrate_drift, load_encoder
from latentpilot.ae.store import load_encoders, save_encoders
from latentpilot.control.agent.store import save_policy
from latentpilot.data import Dataset, DatasetWriter, LatentpilotError

SAMPLES = sorted((Path(__file__).parent / "samples").glob("format*"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_sample_opens_whole(sample, tmp_path):
    expected, dataset = np.load(sample / "expected.npz"), Dataset(sample / "dataset")
    frames, encoder = dataset.frames(slice(None)), load_encoder(sample / "encoder.safetensors")
    np.testing.assert_equal(
        [frames, dataset.episode, dataset.column("reward")],
        [expected[name] for name in ("frames", "episode", "reward")],
    )
    np.testing.assert_allclose(encoder.encode(frames), expected["latents"], atol=1e-4)
    np.testing.assert_allclose(encoder.decode(expected["latents"]).astype(int), expected["images"], atol=1)
    agent = control.load_agent(sample / "agent")
    np.testing.assert_allclose([agent.act(frame) for frame in frames], expected["actions"], atol=1e-4)
    # Many ways of copying leave hidden files out.
    for name, lost in (("whole", ()), ("visible", [".*"])):
        copy = shutil.copytree(sample, tmp_path / name, ignore=shutil.ignore_patterns(*lost))
        assert 290 < control.run("latentpilot/Reach-v0", copy, steps=300, resume=True).env_steps <= 300


def test_the_manual_is_enough_to_read_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = np.load(shutil.copytree(SAMPLES[-1], tmp_path / "run") / "expected.npz")
    assert np.array_equal(run_page("files.md")["frames"], expected["frames"])

    with safe_open("run/encoder.safetensors", "pt") as file:
        statistics = json.loads(file.metadata()["latentpilot"])["encoders"]["image"]["statistics"]
        tensors = {name.removeprefix("image/"): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def layer(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    change = (torch.from_numpy(expected["frames"]).permute(0, 3, 1, 2) / 255 - tensors["background"]) / tensors[
        "contrast"
    ]
    stem = F.conv2d(F.conv2d(change, *layer("stem.0"), 4).relu(), *layer("stem.2"), 1, 1).relu()
    coarse = F.conv2d(F.conv2d(stem, *layer("summarise.0"), 2, 1).relu(), *layer("summarise.2"), 2, 1).relu()
    logits, shift_x, shift_y = F.conv2d(stem, *layer("locate")).chunk(3, 1)
    weights, centres = (4 * logits).flatten(2).softmax(2).view_as(logits), torch.arange(4) - 1.5
    x, y = ((weights * place).sum((2, 3)) / 2 for place in (centres + shift_x, centres[:, None] + shift_y))
    features = torch.cat([x, y, F.linear(coarse.flatten(1), *layer("summarise.5"))], 1).numpy()
    np.testing.assert_allclose((features - statistics["mean"]) / statistics["std"], expected["latents"], atol=1e-4)


@pytest.fixture
def agent(tmp_path):
    """The first sample's agent, written again in today's formats."""
    folder = shutil.copytree(SAMPLES[0] / "agent", tmp_path / "agent")
    policy = control.load_agent(folder).policy
    save_encoders(folder / "encoder.safetensors", load_encoders(folder / "encoder.safetensors"))
    save_policy(folder, policy, 1)
    return folder


def edit(path, old, new, **more):
    with safe_open(path, "pt") as file:
        header = file.metadata()["latentpilot"]
    assert old in header
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | more, path, {"latentpilot": header.replace(old, new, 1)})


@pytest.mark.parametrize("name", ["encoder.safetensors", "policy.safetensors"])
def test_zeroed_weights_are_found(agent, name):
    whole = (agent / name).read_bytes()
    half = (len(whole) - int.from_bytes(whole[:8], "little")) // 2
    (agent / name).write_bytes(whole[:-half] + bytes(half))
    with pytest.raises(LatentpilotError, match=f"{name} is damaged.*checksum"):
        control.load_agent(agent)


@pytest.mark.parametrize("field", ['"width": ', '"dense": ', '"keypoints": '])
def test_a_header_cannot_ask_for_a_larger_network_than_its_file(agent, monkeypatch, field):
    edit(agent / "encoder.safetensors", field, f"{field}400")
    monkeypatch.setattr(torch.nn, "Conv2d", lambda *_: pytest.fail("the network was built"))
    with pytest.raises(LatentpilotError, match="do not match its header"):
        load_encoder(agent / "encoder.safetensors")


def test_an_endless_history_is_refused(agent):
    header = json.loads((agent / "agent.json").read_text())
    header["interface"]["history"] = 10**9
    (agent / "agent.json").write_text(json.dumps(header))
    with pytest.raises(LatentpilotError, match="do not belong together"):
        control.load_agent(agent)


def test_no_layer_of_a_policy_is_dropped(agent, tmp_path):
    old = shutil.copytree(SAMPLES[0] / "agent", tmp_path / "old")
    edit(old / "policy.safetensors", "", "", **{"norm.weight": torch.ones(8)})
    with pytest.raises(LatentpilotError, match="do not belong together"):
        control.load_agent(old)
    edit(agent / "policy.safetensors", '"linear"', '"linear", "layer_norm"')
    with pytest.raises(LatentpilotError, match='kind "layer_norm"'):
        control.load_agent(agent)


@pytest.mark.parametrize("round", [1, 2])
def test_an_agent_refuses_a_foreign_encoder_but_takes_a_drift_score(agent, round):
    path, policy = agent / "encoder.safetensors", control.load_agent(agent).policy
    shutil.copy(path, agent / "encoder-2.safetensors")
    save_policy(agent, policy, 1, round)
    encoders = load_encoders(path)
    with DatasetWriter(agent / "frames", {"image": encoders["image"].spec}) as writer:
        for frame in np.random.default_rng(0).integers(0, 256, (400, 16, 16, 3), np.uint8):
            writer.add(0, {"image": frame})
    save_encoders(path, {"image": calibrate_drift(encoders["image"], Dataset(agent / "frames"))})
    assert control.load_agent(agent).has_drift
    next(encoders["image"].parameters()).mul_(2)
    save_encoders(path, encoders)
    with pytest.raises(LatentpilotError, match=r"encoder\.safetensors is not the encoder that this agent learned on"):
        control.load_agent(agent)


UNDER_A_CAP = """
import json, re, resource, shutil, sys, time
from pathlib import Path
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
from latentpilot import ae, control, data

sample, run = Path(sys.argv[1]), Path("run")
resume = lambda: control.run("latentpilot/Reach-v0", run, resume=True, settings={"checks": False})
readers = {
    next(sample.glob("dataset/shard-*")).relative_to(sample): lambda: data.Dataset(run / "dataset"),
    "encoder.safetensors": lambda: ae.load_encoder(run / "encoder.safetensors"),
    "agent/agent.json": lambda: control.load_agent(run),
    "agent/policy.safetensors": lambda: control.load_agent(run),
    "agent/checkpoint.safetensors": resume,
    "run.json": resume,
}
instead = lambda first, second: lambda whole: next(
    other for name in (first, second) if (other := (sample / name).read_bytes()) != whole
)
damages = {
    "empty": lambda whole: b"",
    "truncated": lambda whole: whole[: len(whole) // 2],
    "other JSON": instead("agent/agent.json", "run.json"),
    "other tensors": instead("agent/policy.safetensors", "encoder.safetensors"),
    "newer": lambda whole: re.sub(rb'(version.?": )\\d', rb"\\g<1>7", whole),
    "huge claim": lambda whole: (1 << 40).to_bytes(8, "little") + whole[8:],
}
for name, read in readers.items():
    for damage, spoil in damages.items():
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(sample, run, ignore=shutil.ignore_patterns(".*"))
        (run / name).write_bytes(spoil((sample / name).read_bytes()))
        start, message = time.monotonic(), "it opened"
        try:
            read()
        except data.LatentpilotError as error:
            message = str(error)
        print(json.dumps([Path(name).name, damage, message, time.monotonic() - start]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a memory limit")
def test_damaged_files_are_named_under_a_2_gb_cap(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, SAMPLES[-1]], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 36
    for name, damage, message, _ in results:
        assert name in message and ("Upgrade latentpilot" in message) == (damage == "newer"), (name, damage, message)
    print(f"The slowest answer took {max(seconds for *_, seconds in results):.1f} s.")
