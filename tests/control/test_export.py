"""An exported file acts as its agent does, in a loop that knows nothing of latentpilot."""

import json
import re
import subprocess
import sys
from pathlib import Path

import guest_envs
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from typer.testing import CliRunner

from latentpilot import ae, control
from latentpilot.ae.encoder import Encoder, EncoderInfo, Statistics
from latentpilot.ae.models import Architecture, Autoencoder
from latentpilot.ae.preprocess import Prepare
from latentpilot.cli.commands import app
from latentpilot.control.agent.agent import Agent, Interface
from latentpilot.control.agent.policy import OnnxPolicy, Policy
from latentpilot.control.agent.policy_input import PolicyInput
from latentpilot.control.agent.store import save_policy, start_folder
from latentpilot.control.config.resolve import resolve
from latentpilot.control.exporting.graph import PortableResize
from latentpilot.control.learners.build import build_learner
from latentpilot.data import Dataset, LatentpilotError, Recipe, make_env
from latentpilot.data.dataset.shard_writer import DatasetWriter
from latentpilot.data.envs.player import Player
from latentpilot.data.spec import infer_spec

pytestmark = pytest.mark.usefixtures("one_thread")
ROOT = Path(__file__).parents[2]
LATENTS = 6


def __init__(self, inputs, actions):
    self.observation_space, self.action_space = gym.spaces.Box(-9, 9, (inputs,)), actions


def untrained(spec):
    # Tracing a resize is slow, so only one uint8 camera and one depth camera have it.
    spec = spec.viewed((2, 1, 0, 3), (20, 17) if spec.hwc[0] == 40 or spec.dtype == "float32" else None)
    architecture = Architecture(1, LATENTS - 2, 4, spec.depths)
    model = Autoencoder(architecture, spec.hwc[2], spec.seen)
    model.contrast.fill_(0.05)
    model.background.fill_(0.1)
    return Encoder(EncoderInfo(spec, architecture, Statistics(*((x,) * LATENTS for x in (0.0, 0.2, 0.1)))), model)


def make_agent(folder, recipe, algo, history=2, encoder=untrained):
    """An untrained agent in `folder / "agent"`, whose drift score knows the frames in `folder / "frames"`."""
    torch.manual_seed(0)
    player = Player(make_env(recipe), replace(recipe, realtime=False))
    schema, actions, *_ = player.describe()
    schema = replace(schema, goal_gap=schema.goals)
    with DatasetWriter(folder / "frames", schema.cameras) as writer:
        for step in range(60):
            if step % 3 == 0:
                player.reset(step, training=False)
            seen = player.observe()
            writer.add(step // 3, seen, {f"sensors/{key}": seen[key] for key in schema.sensors})
            player.step(np.ones(actions.axes))
    dataset = Dataset(folder / "frames")
    encoders = {key: ae.calibrate_drift(encoder(spec), dataset, key) for key, spec in dataset.cameras.items()}
    size = PolicyInput(schema, encoders, actions.space, history).size
    small = {"hidden": [16], "buffer_size": 1000}
    settings = resolve("", overrides=dict.fromkeys(("sac", "td3", "dqn"), small) | {"ppo.lstm_size": 8})
    policy = build_learner(settings, algo, size, actions, 1, 0, torch.device("cpu")).policy()
    # A new policy hardly heeds its input.
    weight, bias = policy.layers[-1]
    weight.normal_(0, weight.shape[1] ** -0.5)
    bias.zero_()
    start_folder(folder / "agent", Interface(recipe, schema, actions, history), encoders, settings, 0)
    save_policy(folder / "agent", policy, 0)
    return folder / "agent"


def compare(path, agent):
    """Drive the plain env with the file, and return its actions."""
    session, schema = onnxruntime.InferenceSession(path), agent.interface.schema
    env, actions = make_env(agent.interface.recipe), []
    assert [port.name for port in session.get_inputs()] == [*schema.keys, "memory"]
    for seed in range(3):
        observation, info = env.reset(seed=seed)
        memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
        agent.reset()
        for _ in range(20):
            feed = schema.select(observation, info)
            feed |= {key: np.float32(feed[key]).ravel() for key in schema.sensors}
            action, memory, drift = session.run(None, feed | {"memory": memory})
            assert env.action_space.contains(action)
            np.testing.assert_allclose(action, agent.act(observation, info), rtol=0, atol=1e-4)
            assert drift == pytest.approx(agent.drift(observation, info), rel=1e-3)
            observation, *_, info = env.step(action)
            actions.append(action)
    return np.array(actions)


def borrowed(spec):
    layers = nn.Conv2d(spec.hwc[2], 3, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(48, LATENTS)
    layers[0].weight.data *= 30
    return ae.module_encoder(nn.Sequential(*layers), np.zeros(spec.shape, spec.dtype))


@pytest.mark.parametrize(
    ("algo", "recipe", "options"),
    [
        ("ppo", Recipe("latentpilot/ReachTwoCameras-v0", observe=("cameras", "reversed", "info/time_left")), {}),
        ("td3", Recipe("latentpilot/ImageGoal-v0", {"size": 32}), {"history": 1}),
        ("dqn", Recipe("latentpilot/ReachDiscrete-v0", stack=2), {"history": 3}),
        ("recurrent-ppo", Recipe("latentpilot/StackedGoal-v0", {"size": 16}, repeat=2), {"encoder": borrowed}),
    ],
)
def test_a_file_acts_as_its_agent(tmp_path, algo, recipe, options):
    folder = make_agent(tmp_path, recipe, algo, **options)
    result = control.export(folder, tmp_path / "a.onnx", dataset=tmp_path / "frames")
    assert result.max_action_error < 1e-4
    assert result.checked_steps >= 60
    assert compare(result.file, control.load_agent(folder)).std(0).min() > 0.01


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A SAC agent with a depth camera, repeated and mapped actions, exported by the command in its own env."""
    folder = tmp_path_factory.mktemp("export")
    recipe = Recipe("latentpilot/ReachDepth-v0", repeat=3, action_matrix=((1.0, 0.5, 0.0), (0.0, -2.0, 1.0)))
    words = ["export", make_agent(folder, recipe, "sac"), "--out", folder / "agent.onnx", "--hz", 20, "--json"]
    return folder, json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)


def test_repeats_and_the_action_mapping_are_inside(exported):
    folder, result = exported
    assert result["max_action_error"] < 1e-4
    assert result["checked_on"] == ["latentpilot/ReachDepth-v0"]
    actions = compare(folder / "agent.onnx", control.load_agent(folder / "agent"))
    assert np.diff(actions[:7], axis=0).any(1).tolist() == [False, False, True] * 2


def test_the_file_describes_itself_and_not_the_machine(exported):
    path = exported[0] / "agent.onnx"
    facts = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    camera = {"height": 32, "width": 32, "layout": "HW", "dtype": "float32", "channels": ["depth"]}
    assert json.loads(facts["cameras"]) == {"image": camera | {"colour_order": None}}
    assert [json.loads(facts[name]) for name in ("control_hz", "action_repeat", "drift_threshold")] == [20, 3, 1]
    assert b".py" not in path.read_bytes()


def test_the_documented_loop_scores_as_evaluate_does_without_torch(exported):
    folder = exported[0]
    loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)[0]
    setup = "import sys; sys.modules['torch'] = None\n"
    setup += "from latentpilot.data.envs.examples.cameras import DepthReach; env = DepthReach()\n"
    setup += "from functools import partial; env.reset = partial(env.reset, seed=5)\n"
    done = subprocess.run(
        [sys.executable, "-c", setup + loop + "print(total)"], cwd=folder, capture_output=True, text=True, check=True
    )
    scored = control.evaluate(folder / "agent", episodes=1, seed=5)
    assert float(done.stdout.split()[-1]) == pytest.approx(scored.mean_return, abs=1e-3)
    assert 0 < scored.mean_drift < 2
    assert scored.lost_share < 0.5


def test_nested_actions_are_played_and_exported(tmp_path):
    env = f"{guest_envs.__file__}:Gripper"
    agent = control.load_agent(make_agent(tmp_path, Recipe(env), "sac"))
    assert agent.act(guest_envs.Gripper().reset(seed=0)[0]) in guest_envs.Gripper().action_space
    result = control.export(agent, tmp_path / "a.onnx", env=env)
    assert result.max_action_error < 1e-4 and result.checked_steps > 290
    facts = onnxruntime.InferenceSession(result.file).get_modelmeta().custom_metadata_map
    assert [part["key"] for part in json.loads(facts["action_nesting"])["parts"]] == ["move", "hand"]


def test_an_evaluation_names_what_was_played_and_scores_a_stalled_episode(tmp_path):
    env = f"{guest_envs.__file__}:Unending"
    agent = make_agent(tmp_path, Recipe(env, {"wanders": True}, max_episode_steps=9), "sac")
    played = control.evaluate(agent, env=env, episodes=1)
    assert (played.env, played.env_args) == (env, {"wanders": True})
    assert (played.max_episode_steps, played.cut_episodes) == (9, 0)
    unlimited = {"env.args.wanders": False, "env.max_episode_steps": None}
    played = control.evaluate(agent, env=env, episodes=1, settings=unlimited)
    assert (played.returns, played.max_episode_steps, played.cut_episodes) == ([0], None, 1)


def test_an_option_that_would_do_nothing_is_refused(exported, tmp_path):
    agent, frames, out = exported[0] / "agent", exported[0] / "frames", tmp_path / "a.onnx"
    for name, line in {
        "--set env.cut": f"evaluate {agent} --set env.cut=5",
        "--set env.hz": f"evaluate {agent} --set env.hz=20",
        "--force": f"evaluate {agent} --force",
        "--seed": f"evaluate {agent} --seed 3 --hz 20 --neutral 0,0",
        "--set env.repeat": f"export {agent} --out {out} --set env.repeat=2",
        "--set workers": f"export {agent} --out {out} --set workers=2",
        "--env-arg": f"export {agent} --out {out} --dataset {frames} --env-arg size=9",
        "--hz": f"export {agent}/encoder.safetensors --out {out} --dataset {frames} --hz 5",
        "--device": "doctor latentpilot/Reach-v0 --device cuda",
    }.items():
        assert f"error: {name} would have no effect" in CliRunner().invoke(app, line.split()).stderr


def test_only_our_own_file_is_replaced(exported, tmp_path):
    folder = exported[0]
    with pytest.raises(LatentpilotError, match="replace it with --force"):
        control.export(folder / "agent", folder / "agent.onnx")
    (tmp_path / "theirs.onnx").write_text("precious")
    with pytest.raises(LatentpilotError, match="latentpilot did not write it"):
        control.export(folder / "agent", tmp_path / "theirs.onnx", force=True)


def test_it_is_refused_without_fitting_frames(exported, tmp_path):
    coded = make_agent(tmp_path, Recipe("latentpilot.data.envs.examples:Reach"), "sac")
    with pytest.raises(LatentpilotError, match=r"is code.*--dataset or --env"):
        control.export(coded, tmp_path / "a.onnx")
    with pytest.raises(LatentpilotError, match=r"trained on 32x32 RGB.*is 32x32 depth"):
        control.export(coded, tmp_path / "a.onnx", dataset=exported[0] / "frames")
    assert not list(tmp_path.glob("*.onnx*"))


class TwoFaced(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + 0.01 * torch.compiler.is_exporting()


def test_a_file_that_acts_differently_is_not_written(tmp_path):
    saved = control.load_agent(make_agent(tmp_path, Recipe("latentpilot/Reach-v0"), "sac", 1))
    saved.policy.layers[0] = saved.policy.layers[0][0][:, :3].contiguous(), saved.policy.layers[0][1]
    encoder = ae.module_encoder(TwoFaced(), np.zeros((32, 32, 3), np.uint8))
    agent = Agent(saved.interface, {"image": encoder}, saved.policy)
    with pytest.raises(LatentpilotError, match="its action differs by"):
        control.export(agent, tmp_path / "a.onnx", dataset=tmp_path / "frames")
    assert not list(tmp_path.glob("*.onnx*"))
    with pytest.raises(LatentpilotError, match="no drift score"):
        agent.drift(np.zeros((32, 32, 3), np.uint8))


def test_an_encoder_exports_alone_whatever_its_cameras_are_called(tmp_path):
    spec = infer_spec((3, 24, 24), "uint8")
    frames = np.random.default_rng(0).integers(0, 256, (4, *spec.shape), np.uint8)
    with DatasetWriter(tmp_path / "frames", {"view": spec, "latent": spec}) as writer:
        for frame in frames:
            writer.add(0, {"view": frame, "latent": frame})
    encoders = {"view": untrained(spec), "latent": untrained(spec)}
    ae.save_encoders(tmp_path / "e.safetensors", encoders)
    result = control.export(tmp_path / "e.safetensors", tmp_path / "e.onnx", dataset=tmp_path / "frames")
    assert (result.max_action_error, result.has_drift) == (None, False)
    (latent,) = onnxruntime.InferenceSession(result.file).run(["latent_"], {"view": frames[0], "latent": frames[1]})
    expected = [*encoders["view"].encode(frames[:1])[0], *encoders["latent"].encode(frames[1:2])[0]]
    np.testing.assert_allclose(latent, expected, atol=1e-4)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_quick_policy_follows_its_weights(recurrent):
    torch.manual_seed(0)
    lstm = (torch.randn(16, 8), torch.randn(16)) if recurrent else None
    policy = Policy([(torch.randn(2, 4), torch.zeros(2))], "relu", "tanh", [], lstm)
    quick, inputs, memory = OnnxPolicy(policy), torch.randn(1, 4), policy.initial_memory(1).normal_()
    for _ in range(2):
        torch.testing.assert_close(quick(inputs, memory), policy(inputs, memory))
        policy.layers[0][0].neg_()


def test_a_tie_is_the_narrowest_lead_on_any_axis():
    policy = Policy([(torch.eye(5), torch.zeros(5))], "relu", "argmax", [3, 2])
    assert policy.margin(torch.tensor([[0.0, 0.0, 10.0, 4.0, 5.0]]), policy.initial_memory(1)) == pytest.approx(0.1)


@pytest.mark.parametrize("channels", [1, 3, 6])
@pytest.mark.parametrize(
    ("before", "after"), [((400, 600), (64, 96)), ((97, 131), (33, 131)), ((40, 37), (64, 50)), ((90, 1280), (90, 16))]
)
def test_the_portable_resize_gives_the_same_bytes(before, after, channels):
    spec = infer_spec((*before, channels), "uint8").viewed((0, 0, 0, 0), after)
    frames = torch.randint(256, (2, *spec.hwc), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(PortableResize(spec)(frames.permute(0, 3, 1, 2)), Prepare(spec).shrink(frames))


def test_a_real_time_agent_keeps_its_limit_and_its_rate(tmp_path):
    recipe = Recipe("latentpilot/Reach-v0", realtime=True, hz=500, neutral=(0.5, 0), max_change=0.05)
    agent = make_agent(tmp_path, recipe, "sac")
    assert control.export(agent, tmp_path / "agent.onnx", dataset=tmp_path / "frames").control_hz == 500
    actions = compare(tmp_path / "agent.onnx", control.load_agent(agent)).reshape(3, 20, 2)
    changes = np.diff(actions, axis=1, prepend=np.tile(recipe.neutral, (3, 1, 1)))
    assert np.abs(changes).max() == pytest.approx(0.05, abs=1e-6)
