"""Any observation: `VecEncode`, `Agent.act` and encoding each frame alone must agree."""

from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot import control
from latentpilot.ae.encoder import Encoder, EncoderInfo, Statistics
from latentpilot.ae.models import Architecture, Autoencoder
from latentpilot.ae.preprocess import as_tensor
from latentpilot.ae.store import load_encoders, save_encoders
from latentpilot.control import Agent, VecEncode
from latentpilot.control.agent.agent import Interface
from latentpilot.control.agent.policy import Policy
from latentpilot.control.agent.policy_input import Numbers, standardised
from latentpilot.data import Dataset, DatasetWriter, FlatKeys, LatentpilotError, Recipe, make_env
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.examples.cameras import TwoCameraReach
from latentpilot.data.envs.inputs import breaches, camera_note, infer_schema
from latentpilot.data.envs.player import Player
from latentpilot.data.schema import Schema, Sensor, leaves

pytestmark = pytest.mark.usefixtures("one_thread")
LATENTS, MOTION, ACTIONS = 5, 0.5, spaces.Box(-1, 1, (2,))
SHAPES = [
    (20, 24),
    (20, 24, 1),
    (1, 20, 24),
    (20, 24, 3),
    (3, 20, 24),
    (2, 20, 24),
    (20, 24, 4),
    (2, 20, 24, 3),
    (2, 3, 20, 24),
]

cameras = st.builds(
    lambda shape, dtype: spaces.Box(0, 1 if "float" in dtype else 255, shape, dtype),
    st.sampled_from(SHAPES),
    st.sampled_from(["uint8", "uint16", "float32", "float64"]),
)
sensors = st.sampled_from(
    [spaces.Box(-3, 3, (2, 2)), spaces.Box(-3, 3, (), np.float64), spaces.Discrete(3, start=-1), spaces.MultiBinary(3)]
)


def nestings(parts):
    keyed = st.dictionaries(st.sampled_from(["z", "a.b", "m", "0"]), parts, min_size=1, max_size=2)
    return keyed.map(lambda parts: spaces.Dict(list(parts.items()))) | st.lists(parts, min_size=1, max_size=2).map(
        spaces.Tuple
    )


trees = st.recursive(cameras | sensors, nestings, max_leaves=4)
observation_spaces = cameras | st.builds(
    lambda tree, camera: spaces.Dict([("tree", tree), ("eye", camera)]), trees, cameras
)


class Noise(gym.Env):
    action_space = ACTIONS

    def __init__(self, space, length, terminates, log):
        self.observation_space, self.length, self.terminates, self.log = space, length, terminates, log

    def reset(self, *, seed=None, options=None):
        self.log.append([self.observation_space.sample()])
        return self.log[-1][-1], {}

    def step(self, action):
        self.log[-1].append(self.observation_space.sample())
        over = len(self.log[-1]) > self.length
        return self.log[-1][-1], 0.0, over and self.terminates, over and not self.terminates, {}


@cache
def untrained(spec):
    torch.manual_seed(0)
    architecture = Architecture(1, LATENTS - 2, 4, spec.depths)
    statistics = Statistics((0.0,) * LATENTS, (0.02,) * LATENTS, (MOTION,) * LATENTS)
    return Encoder(EncoderInfo(spec, architecture, statistics), Autoencoder(architecture, spec.hwc[2], spec.seen))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    observation_spaces, st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=2), st.integers(1, 3)
)
def test_the_wrapper_the_agent_and_single_frames_agree(space, endings, history):
    space.seed(0)
    schema, parts, logs = infer_schema(space), dict(leaves(space, "image")), [[] for _ in endings]
    encoders = {key: untrained(spec) for key, spec in schema.cameras.items()}
    envs = [Noise(space, *ending, log) for ending, log in zip(endings, logs, strict=True)]
    venv = VecEncode(DummyVecEnv([partial(FlatKeys, env) for env in envs]), encoders, history)
    weights = torch.randn(2, venv.observation_space.shape[0], generator=torch.Generator().manual_seed(0)) / 20
    policy = Policy([(weights, torch.zeros(2))], "relu", "tanh", [])

    def act(vectors):
        return np.tanh(vectors @ weights.numpy().T)

    vectors = venv.reset()
    seen = [[[vector]] for vector in vectors]
    for _ in range(5):
        vectors, _, dones, infos = venv.step(act(vectors))
        for episodes, vector, done, info in zip(seen, vectors, dones, infos, strict=True):
            episodes[-1].append(info["terminal_observation"] if done else vector)
            episodes += [[vector]] * int(done)

    agent = Agent(Interface(Recipe(""), schema, map_actions(ACTIONS, Recipe("")), history), encoders, policy)
    for episodes, log in zip(seen, logs, strict=True):
        for vectors, observations in zip(episodes, log, strict=True):
            agent.reset()
            latents, action = [], np.zeros(2)
            for vector, observation in zip(vectors, observations, strict=True):
                flat = dict(leaves(observation, "image"))
                latents.insert(0, np.concatenate([encoders[key].encode(flat[key][None])[0] for key in encoders]))
                past = latents + latents[-1:] * history
                changes = [np.arcsinh((past[i] - past[i + 1]) / MOTION) for i in range(history - 1)]
                others = [spaces.flatten(parts[key], flat[key]) for key in schema.sensors]
                expected = np.concatenate([past[0], *changes, action if history > 1 else [], *others])
                np.testing.assert_allclose(vector, expected, atol=2e-3)
                action = agent.act(observation)
                np.testing.assert_allclose(action, act(vector), atol=2e-3)


@pytest.mark.parametrize(
    ("env", "choice", "keys"),
    [
        ("latentpilot/ReachTwoCameras-v0", {}, ["cameras/scene", "cameras/wrist", "reversed"]),
        ("latentpilot/ReachTwoCameras-v0", {"ignore": ("cameras/wrist", "reversed")}, ["cameras/scene"]),
        ("latentpilot/ReachTwoCameras-v0", {"observe": ("cameras/wrist", "reversed")}, ["cameras/wrist", "reversed"]),
        (
            "latentpilot/ReachTwoCameras-v0",
            {"observe": ("info/time_left",)},
            ["cameras/scene", "cameras/wrist", "info/time_left"],
        ),
        ("Pendulum-v1", {}, ["image"]),
        ("Pendulum-v1", {"observe": ("state",)}, ["image", "state"]),
    ],
)
def test_only_what_is_asked_for_is_observed(env, choice, keys):
    recipe = Recipe(env, **choice)
    player = Player(make_env(recipe), recipe)
    player.reset(0, training=False)
    assert list(player.observe()) == keys
    assert player.breaches() == []


def test_a_wrong_name_lists_the_inputs():
    with pytest.raises(LatentpilotError, match=r'no input "wrist".*cameras/wrist'):
        infer_schema(TwoCameraReach().observation_space, Recipe("Env", ignore=("wrist",)))


def test_a_value_from_info_reaches_a_script_at_the_right_step():
    venv = make_vec_env(lambda: FlatKeys(TwoCameraReach()), 2)
    encoders = {key: untrained(spec) for key, spec in infer_schema(venv.observation_space).cameras.items()}
    venv = VecEncode(venv, encoders, observe=["info/time_left"])
    assert venv.reset()[0, -1] == 0
    steps = [venv.step(np.zeros((2, 2))) for _ in range(21)]
    assert [vectors[0, -1] for vectors, *_ in steps] == [*range(19, 0, -1), 0, 19]


def test_two_cameras_a_switch_and_info_go_from_run_to_a_plain_loop(tmp_path):
    env_id, observe = "latentpilot/ReachTwoCameras-v0", ["cameras", "reversed", "info/time_left"]
    quick = {"env.observe": observe, "ae.sizes": {"cameras/scene": [24, 24]}, "run.ae_steps": 5, "workers": 1}
    run = control.run(env_id, tmp_path, steps=300, episodes=1, settings=quick | {"agent.evaluations": 1})
    agent, env, total = control.load_agent(run.agent), TwoCameraReach(), 0
    assert [encoder.spec.seen for encoder in agent.policy_input.encoders.values()] == [(24, 24), (32, 32)]
    assert 4 < agent.interface.schema.sensors["info/time_left"].std[0] < 7
    observation, info = env.reset(seed=0)
    with pytest.raises(LatentpilotError, match="Pass the env's info"):
        agent.act(observation)
    agent.reset()
    for _ in range(20):
        observation, reward, _, _, info = env.step(agent.act(observation, info))
        total += reward
    assert total == pytest.approx(run.returns[0])


PICTURE, PAIR = spaces.Box(0, 255, (20, 24, 3), np.uint8), spaces.Box(-1, 1, (2,))
ODD_KEYS = ["/joint_states", "joint_states", "a//b", "a/b", "a/b'", "a/b/c", "", "image", ".", "x/../y", "глаз", "%2F"]


@pytest.mark.parametrize("part", [PICTURE, PAIR], ids=["cameras", "sensors"])
def test_any_key_goes_through_a_dataset_and_an_encoder_file(tmp_path, part):
    space = spaces.Dict([*((key, part) for key in ODD_KEYS), ("a", spaces.Dict(b=part)), ("eye", PICTURE)])
    space.seed(0)
    schema, observation = infer_schema(space), space.sample()
    seen = schema.select(dict(reversed(observation.items())))
    assert len({value.tobytes() for value in seen.values()}) == len(space)
    assert all(np.array_equal(value, seen[key]) for key, value in schema.select(observation).items())
    with DatasetWriter(tmp_path, schema.cameras) as writer:
        writer.add(0, seen, {f"sensors/{key}": seen[key] for key in schema.sensors})
    dataset = Dataset(tmp_path)
    assert sorted(dataset.columns) == sorted(f"sensors/{key}" for key in schema.sensors)
    for key, value in seen.items():
        stored = dataset.frames([0], key) if key in schema.cameras else dataset.column(f"sensors/{key}")
        assert np.array_equal(stored[0], value)
    save_encoders(tmp_path / "e", {key: untrained(spec) for key, spec in schema.cameras.items()})
    assert list(load_encoders(tmp_path / "e")) == list(schema.cameras)


def test_lists_and_tuples_are_read_as_the_space_says_and_text_is_dropped():
    space = spaces.Tuple([PICTURE, spaces.Tuple([PAIR, PAIR]), spaces.Text(9)])
    observation = [PICTURE.sample(), [[0.5, 1], (0, -1)], "go"]
    flat = FlatKeys(Noise(space, 1, False, []))
    for found in infer_schema(space).select(observation), flat.observation(observation):
        assert list(found) == ["0", "1/0", "1/1"] and [*found["1/0"], *found["1/1"]] == [0.5, 1, 0, -1]
    assert list(DummyVecEnv([lambda: flat]).reset()) == ["0", "1/0", "1/1"]


def test_a_small_image_that_gives_way_to_the_rendered_frame_is_named_with_its_setting():
    space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8))
    note = camera_note(space, Recipe("Grid"), infer_schema(space, sample_frame=PICTURE.sample))
    assert "(7, 7, 3)" in note and note.endswith("--set env.layout=HWC")
    recipe = Recipe("Grid", layout="HWC")
    schema = infer_schema(space, recipe, sample_frame=PICTURE.sample)
    assert schema.cameras["image"].hwc == (7, 7, 3) and camera_note(space, recipe, schema) is None


def sensed(measured, later):
    schema = standardised(Schema({}, {"s": Sensor(measured.shape[1])}), {"s": measured})
    return Numbers.of(schema.sensors["s"])(as_tensor(later)).numpy()


@pytest.mark.parametrize(
    ("dtype", "unit", "offset"),
    [("f4", 1e-9, 0), ("f4", 1e9, 0), ("f4", 1, 1e3), ("f8", 1, 1.7e9), ("f8", 1e-9, 1), ("i8", 1e6, 1e15)],
)
def test_sensors_in_any_unit_give_the_same_input(dtype, unit, offset):
    # A position, a flag that is seldom set, and a number that random play leaves alone.
    rows = np.c_[np.random.default_rng(0).normal(size=200), np.arange(200) % 50 == 0, np.full(200, 0.25)]
    later = np.array([[1, 1, 0.25], [-2, 0, 1.25]])
    plain = sensed(rows, later)
    np.testing.assert_allclose(plain, [[1, 1, 0], [-2, 0, 1]], atol=0.15)
    np.testing.assert_allclose(sensed(*((x * unit + offset).astype(dtype) for x in (rows, later))), plain, atol=1e-3)


def test_infinity_within_the_bounds_is_a_reading_and_nan_is_not():
    rows = np.float32([[1, np.inf], [3, np.inf], [np.inf, np.inf], [np.nan, np.inf]])
    inputs = sensed(rows, rows)
    assert inputs[0, 0] == -inputs[1, 0] < inputs[1, 0] < inputs[2, 0] and np.isfinite(inputs[:3]).all()
    assert np.isnan(inputs[3, 0])

    def fatal(value, high):
        space = spaces.Dict(eye=PICTURE, lidar=spaces.Box(0, high, (1,)))
        return [fault.fatal for fault in breaches({"lidar": np.float32([value])}, space, infer_schema(space), "Env")]

    assert [fatal(np.inf, np.inf), fatal(np.inf, 9), fatal(np.nan, np.inf)] == [[], [True], [True]]
    assert fatal(2e-9, 1e-9) == [False]


def test_topics_with_infinite_readings_go_from_run_to_an_exported_file(tmp_path):
    quick = {"ae.size": [24, 24], "ae.width": 8, "run.ae_steps": 4, "workers": 1, "agent.evaluations": 1}
    run = control.run(
        f"{Path(__file__).parents[1] / 'topic_env.py'}:Topics", tmp_path, steps=300, episodes=1, settings=quick
    )
    assert np.isinf(Dataset(run.dataset).column("sensors//scan/0")).any()
    assert 1e-12 < control.load_agent(run.agent).interface.schema.sensors["/scan/0"].std[0] < 1e-9
    # It writes nothing unless the file acts as the agent does.
    control.export(run.agent, tmp_path / "agent.onnx", dataset=run.dataset)
    assert (tmp_path / "agent.onnx").exists()
