import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from latentpilot.data import LatentpilotError, Recipe
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.inputs import infer_schema
from latentpilot.data.spec import infer_spec

sides = st.integers(17, 60)


@settings(derandomize=True, deadline=None)
@given(sides, sides, st.integers(1, 12), st.booleans(), st.sampled_from(["uint8", "uint16", "float32"]))
def test_every_layout_gives_the_same_frames(height, width, channels, channels_first, dtype):
    frames = np.random.default_rng(0).integers(0, 255, (2, height, width, channels)).astype(dtype)
    raw = frames.transpose(0, 3, 1, 2) if channels_first else frames
    spec = infer_spec(raw.shape[1:], dtype)
    assert np.array_equal(spec.channels_last(raw), frames)
    assert np.array_equal(spec.channels_last(frames), frames)


@pytest.mark.parametrize("shape", [(), (3,), (128,), (15, 7), (4, 4, 4)])
def test_small_arrays_are_not_images(shape):
    assert infer_spec(shape, "float32") is None


def test_an_ambiguous_shape_names_the_option_that_settles_it():
    with pytest.raises(LatentpilotError, match=r"env\.layout"):
        infer_spec((12, 12, 12), "uint8")
    assert infer_spec((12, 12, 12), "uint8", "CHW").layout == "CHW"


def test_frames_in_another_range_or_without_a_batch_axis_are_refused():
    spec = infer_spec((20, 30, 3), "uint8")
    for frames in (np.zeros((1, 20, 30, 3), np.float32), np.zeros((20, 30, 3), np.uint8)):
        with pytest.raises(LatentpilotError, match="20x30 RGB"):
            spec.channels_last(frames)


def test_only_large_frames_are_shrunk():
    assert infer_spec((120, 160, 3), "uint8").viewed((40, 0, 0, 0), None).seen == (80, 160)
    assert infer_spec((400, 600, 3), "uint8").viewed((0, 0, 0, 0), None).seen == (64, 96)
    with pytest.raises(LatentpilotError, match="leaves nothing"):
        infer_spec((20, 30, 3), "uint8").viewed((10, 10, 0, 0), None)


def test_nested_keys_join_with_a_slash():
    inner = spaces.Tuple([spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(4)])
    schema = infer_schema(spaces.Dict({"arm": inner}))
    assert (list(schema.cameras), list(schema.sensors)) == (["arm/0"], ["arm/1"])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-1, 0]), np.float32([3, 0.1])),
        spaces.Box(0, 180, (2, 2), np.int32),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 5], start=[1, 0]),
        spaces.MultiBinary(3),
    ],
)
def test_choices_map_into_the_envs_space(space):
    actions = map_actions(space, Recipe("test"))
    choices = actions.space
    choices.seed(0)
    mapped = [actions.to_env(choices.sample()) for _ in range(100)]
    assert all(space.contains(action) for action in mapped)
    assert len({np.asarray(action).tobytes() for action in mapped}) >= 3


def test_a_matrix_splits_one_axis_into_two_pedals():
    space = spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))
    actions = map_actions(space, Recipe("test", action_matrix=((1, 0), (0, 1), (0, -0.5))))
    assert actions.to_env(np.array([0.5, 1])).tolist() == [0.5, 1, 0]
    assert actions.to_env(np.array([-1, -1])).tolist() == [-1, 0, 0.5]
