"""From a space to what the encoder is given, by the real path: schema, dataset, settled spec and preprocessing."""

import shlex

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from latentpilot.ae.models import Architecture, Autoencoder
from latentpilot.ae.onnx_runtime import onnx_graph
from latentpilot.ae.outside.onnx_graph import INPUT, OUTPUT, OnnxGraph, trace
from latentpilot.ae.preprocess import Prepare, as_tensor
from latentpilot.ae.training.calibrate import survey
from latentpilot.ae.training.cameras import settle
from latentpilot.cli.options import pairs
from latentpilot.control.exporting.graph import PortableResize
from latentpilot.data import Dataset, DatasetWriter
from latentpilot.data.envs.examples import Reach
from latentpilot.data.envs.examples.cameras import DepthReach, TwoCameraReach
from latentpilot.data.envs.inputs import infer_schema
from latentpilot.data.spec import infer_spec

pytestmark = pytest.mark.usefixtures("one_thread")


def play(env, episodes=6, steps=6):
    env.action_space.seed(0)
    frames = []
    for seed in range(episodes):
        frames += [env.reset(seed=seed)[0], *(env.step(env.action_space.sample())[0] for _ in range(steps))]
    return frames


RGB = np.array(play(Reach()))
HAND, TARGET = RGB[..., 1] > 128, RGB[..., 0] > 128
SLOPE = np.linspace(0, 1, 32 * 32).reshape(32, 32)


class Camera:
    """One camera of a space, once these observations have been recorded."""

    def __init__(self, folder, space, observations, kinds=None, key=None):
        self.schema = infer_schema(space)
        with DatasetWriter(folder, self.schema.cameras) as writer:
            for observation in observations:
                writer.add(0, self.schema.select(observation))
        dataset = Dataset(folder)
        self.key = dataset.camera(key)
        self.spec = settle(dataset, self.key, kinds)
        self.model = Autoencoder(Architecture(0, 1, 1, self.spec.depths), self.spec.hwc[2], self.spec.seen)
        self.model.background.copy_(survey(self.prepared(observations), self.spec.depths).background)

    def prepared(self, observations, size=None):
        frames = np.array([self.schema.select(observation)[self.key] for observation in observations])
        return Prepare(self.spec.viewed((0, 0, 0, 0), size))(as_tensor(self.spec.channels_last(frames)))

    def given(self, observations):
        return self.model.fill(self.prepared(observations))


def camera(folder, frames, low, high, kinds=None):
    return Camera(folder, spaces.Box(low, high, frames.shape[1:], frames.dtype.type), frames, kinds)


@st.composite
def boxes(draw):
    """A dtype, its declared bounds, and the part of them that the scene uses."""
    dtype = np.dtype(draw(st.sampled_from(["uint8", "uint16", "int16", "int32", "float16", "float32", "float64"])))
    if dtype.kind == "f":
        unit = 1 if dtype == "float16" else draw(st.sampled_from([1, 255, 1e-9, 1e9]))
        low, high = draw(st.sampled_from([(0, 1), (-1, 1), (0, 50), (0, np.inf), (-np.inf, np.inf)]))
        return dtype, low * unit, high * unit, draw(st.sampled_from([0, 0.6])) * unit, unit
    high = draw(st.sampled_from([1, 10, 255, np.iinfo(dtype).max]))
    return dtype, draw(st.sampled_from([0, np.iinfo(dtype).min])), high, 0, min(high, 3000)


KEYS = st.sampled_from(["", "/", ".", "..", "/cam/image_raw", "a//b", "a.b", "a/", "image", "глаз", "\0"]) | st.text()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    boxes(),
    st.sampled_from(["HW", "HWC", "CHW", "THWC", "TCHW"]),
    st.sampled_from([1, 1, 1, 2, 3, 4, 6]),
    st.lists(KEYS, max_size=2),
    st.sampled_from(["black", "flat", "slope", "noise"]),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_an_object_of_any_value_changes_what_the_encoder_is_given(
    tmp_path_factory, box, layout, channels, keys, scenery, dropouts, recorded, data
):
    dtype, low, high, least, most = box
    rng, stack, channels = np.random.default_rng(0), 1 + ("T" in layout), channels if "C" in layout else 1
    shape = (10, stack, 18, 20, channels)
    shade = {"black": 0, "flat": 0.8, "slope": SLOPE[:18, :20, None], "noise": rng.random(shape)}[scenery]
    scenes = np.broadcast_to(least + (most - least) * shade, shape) * (rng.random(shape) > 0.05 * dropouts)
    scenes = scenes.astype(dtype)
    limits = [0, *(bound for bound in (low, high) if bound > -np.inf)]
    value = data.draw(st.sampled_from(limits) | st.integers(0, 64).map(lambda part: most * part / 64), label="value")
    # Among a sensor's dropouts, a lone pixel with no reading is one more of them.
    side = data.draw(st.integers(1 + (dropouts or scenery == "noise"), 5), label="side")
    channel, marked = data.draw(st.integers(0, channels - 1), label="channel"), scenes.copy()
    for row, frame in enumerate(marked):
        frame[-1, row : row + side, row + 2 : row + 2 + side, channel] = value
    rows = np.flatnonzero((marked != scenes).sum((1, 2, 3, 4)) == side**2)
    assume(len(rows))

    def observed(films):
        order = ["THWC".index(axis) for axis in (*layout, *(axis for axis in "TC" if axis not in layout))]
        frames = [film.transpose(order).reshape([film.shape[axis] for axis in order[: len(layout)]]) for film in films]
        space = spaces.Box(low, high, frames[0].shape, dtype.type)
        for key in keys:
            space, frames = spaces.Dict({key: space}), [{key: frame} for frame in frames]
        return space, frames

    eye = Camera(tmp_path_factory.mktemp("frames"), *observed(marked if recorded else scenes))
    before, after = (eye.given(observed(films[rows])[1]) for films in (scenes, marked))
    assert after.abs().max() <= 2
    assert (after - before).abs().flatten(1).amax(1).min() > 1e-5


@pytest.mark.parametrize("unit", [1, 255, 1e-9, 1e9])
@pytest.mark.parametrize(
    "picture",
    [RGB, RGB[..., 1], RGB // 16, np.uint8(np.where(HAND, 0, np.where(TARGET, 54, 218)))],
    ids=["RGB", "grey", "dark", "black hand"],
)
def test_a_float_picture_is_as_in_uint8_even_in_a_scene_that_was_not_recorded(tmp_path, picture, unit):
    plain, floats = camera(tmp_path / "a", picture, 0, 255), np.float32(picture / 255 * unit)
    eye = camera(tmp_path / "b", floats, 0, unit)
    assert eye.spec.kinds == plain.spec.kinds
    torch.testing.assert_close(eye.given(floats), plain.given(picture))
    torch.testing.assert_close(eye.given(np.float32(unit - floats)), plain.given(255 - picture))


def test_a_smooth_grey_picture_keeps_a_black_speck(tmp_path):
    frames = np.float32(np.broadcast_to(0.1 + 0.8 * SLOPE, HAND.shape))
    frames[range(30), range(30), 5] = 0
    eye = camera(tmp_path, frames, 0, 1)
    assert eye.spec.kinds == ("colour",) and np.array_equal(eye.given(frames)[:, 0], frames)


def test_several_black_objects_of_one_pixel_are_not_dropouts(tmp_path):
    frames, rng = np.float32(np.broadcast_to(0.4 + 0.2 * SLOPE, HAND.shape)), np.random.default_rng(0)
    for frame in frames:
        frame.flat[rng.choice(frame.size, 6, replace=False)] = 0
    assert camera(tmp_path, frames, 0, 1).given(frames)[:, 0].numpy()[frames == 0].max() < 0.01


@pytest.mark.parametrize("size", [None, (12, 12)])
def test_a_mask_is_as_for_0_and_255(tmp_path, size):
    mask = np.uint8(RGB > 128)
    ones, full = camera(tmp_path / "a", mask, 0, 1), camera(tmp_path / "b", 255 * mask, 0, 255)
    assert torch.equal(ones.prepared(mask, size), full.prepared(255 * mask, size))


@pytest.mark.parametrize(
    ("frames", "low", "high"),
    [(RGB, 0, 1), (np.float32(RGB / 255), 0, 255), (np.float32(RGB / 255), -1e3, 1e3), (np.uint16(RGB) * 4, 0, 65535)],
    ids=["broken", "another unit", "loose", "10 bits"],
)
def test_bounds_that_do_not_suit_the_frames_cost_no_contrast(tmp_path, frames, low, high):
    green = camera(tmp_path, frames, low, high).given(frames)[:, 1]
    assert green.min() >= 0 and green.max() <= 1 and green.max() - green.min() > 0.75
    assert len(green.unique()) == len(np.unique(RGB[..., 1]))


def test_a_stack_padded_with_zeros_is_grey_frames_and_alpha_is_not_depth(tmp_path):
    env = gym.wrappers.FrameStackObservation(gym.wrappers.GrayscaleObservation(Reach()), 4, padding_type="zero")
    assert Camera(tmp_path / "stack", env.observation_space, play(env)).spec.kinds == ("colour",) * 4
    rgba = np.pad(RGB, ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=255)
    for name, frames, high in ("bytes", rgba, 255), ("floats", np.float32(rgba / 255), 1):
        eye = camera(tmp_path / name, frames, 0, high)
        assert eye.spec.kinds == ("colour", "colour", "colour", "other")
        np.testing.assert_allclose(eye.given(frames).permute(0, 2, 3, 1)[..., :3], RGB / 255, atol=1e-6)


@pytest.mark.parametrize("holes", ["none", "specks", "shadow"])
@pytest.mark.parametrize(
    ("dtype", "near", "far", "high"),
    [("f4", 0.9, 1.1, 50), ("f4", 1, 2, np.inf), ("f4", 0.986, 1, 1), ("u2", 800, 1500, 65535), ("f8", 1e-9, 2e-9, 1)],
    ids=["loose", "unbounded", "z-buffer", "millimetres", "tiny"],
)
def test_depth_keeps_its_contrast_and_later_values_stay_apart(tmp_path, holes, dtype, near, far, high):
    shape = np.where(HAND, 0, 0.5 + 0.5 * SLOPE)
    lost = {"none": HAND & False, "specks": np.random.default_rng(0).random(HAND.shape) < 0.02, "shadow": TARGET}[holes]
    frames = np.where(lost, 0, near + (far - near) * shape).astype(dtype)
    eye = camera(tmp_path, frames, 0, high)
    images = eye.prepared(frames)[:, 0].numpy()
    assert eye.spec.kinds == ("depth",) and np.abs(images[lost]).max(initial=0) < 1e-3
    np.testing.assert_allclose(images[~lost], (0.1 + shape[~lost]) / 1.1, atol=0.01)
    later = np.array([np.full((32, 32), far * times) for times in (0.01, 0.3, 1, 1.5, 3, 30)], dtype)
    shown = eye.given(later)[:, 0, 0, 0]
    assert (shown.diff() > 0).all() and shown.min() > -1 and shown.max() < 2


def test_the_examples_depth_is_depth_and_its_dropouts_are_hidden(tmp_path):
    frames = np.array(play(DepthReach()))
    eye = Camera(tmp_path / "float", DepthReach().observation_space, frames)
    assert eye.spec.depths and eye.given(frames).min() > 0.09
    env = TwoCameraReach()
    wrist = Camera(tmp_path / "uint16", env.observation_space, play(env), key="cameras/wrist").spec
    assert wrist.depths and wrist.low[0] > 700 and wrist.high == (1500,)


def test_dropouts_and_black_objects_are_told_apart_in_onnx_too(tmp_path):
    frames = np.where(HAND, 0, play(DepthReach()))[..., None]
    frames[:, :3, :3], frames[:, 9, 9], frames[:, 20, 20] = np.inf, np.nan, 1e30
    prepare = Prepare(camera(tmp_path, np.array(play(DepthReach())), 0, 1).spec)
    graph = onnx_graph(torch.nn.Sequential(prepare, torch.nn.Flatten()), as_tensor(frames), "prepare")
    assert prepare.spec.holes == "specks"
    assert torch.equal(graph.forward(as_tensor(frames)) == 0, prepare(as_tensor(frames)).flatten(1) == 0)


def test_a_guess_is_said_in_one_line_with_a_setting_that_overrules_it(tmp_path, capsys):
    camera(tmp_path / "plain", RGB, 0, 255)
    assert not capsys.readouterr().err
    key, frames = "/it's a.camera", np.float32(np.where(HAND, 0, 1 + SLOPE))
    space, seen = spaces.Dict({key: spaces.Box(0, 50, (32, 32))}), [{key: frame} for frame in frames]
    guessed = Camera(tmp_path / "guessed", space, seen)
    (line,) = capsys.readouterr().err.splitlines()
    assert "taken as depth" in line
    kinds = pairs("--set", shlex.split(line.partition("--set ")[2]))["ae.kinds"]
    told = Camera(tmp_path / "told", space, seen, tuple(kinds[key]))
    assert not capsys.readouterr().err
    assert guessed.given(seen).min() < 0.01 and told.given(seen).min() > 0.09


@pytest.mark.parametrize(("dtype", "channels", "size"), [("f4", 1, None), ("u2", 4, (9, 9)), ("f8", 3, None)])
def test_an_exported_graph_prepares_frames_that_it_was_not_traced_on(dtype, channels, size):
    frames = np.random.default_rng(0).choice([0, 0, 10, 60, 300, 65535], (2, 12, 12, channels)).astype(dtype)
    spec = infer_spec(frames.shape[1:], dtype).viewed((0, 0, 0, 0), size)
    spec = replace(spec, low=(10,) * channels, high=(100,) * channels, holes="specks", bounded=True)
    prepare, frames = Prepare(spec), as_tensor(frames)
    expected, prepare.resize = prepare(frames), PortableResize(spec)
    model = trace(prepare, (torch.zeros_like(frames),), "It failed", input_names=[INPUT], output_names=[OUTPUT])
    torch.testing.assert_close(OnnxGraph(model.SerializeToString(), "It")(frames), expected)
    assert prepare(frames.requires_grad_()).requires_grad
