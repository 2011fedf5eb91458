from pathlib import Path

import gymnasium
import numpy as np
import pytest

from latentpilot import control
from latentpilot.data import Dataset, LatentpilotError, Recipe, make_env

pytest.importorskip("gym")
FILE = Path(__file__).parents[1] / "old_gym_envs.py"


@pytest.mark.parametrize("name", ["Slide21", "Slide26"])
@pytest.mark.parametrize(("source", "length", "speed"), [(f"{FILE}:{{}}", 10, 0.1), ("old_gym_envs:{}-v0", 7, 0.05)])
def test_an_old_env_plays_as_a_gymnasium_one(name, source, length, speed):
    env = make_env(Recipe(source.format(name)))
    assert isinstance(env.observation_space, gymnasium.spaces.Dict)
    first, _ = env.reset(seed=3)
    assert first == env.reset(seed=3)[0] != env.reset(seed=4)[0]
    assert env.get_wrapper_attr("speed") == speed
    for step in range(1, length + 1):
        observation, reward, terminated, truncated, info = env.step(0)
        assert (terminated, truncated) == (False, step == length)
    goals = observation["achieved_goal"], observation["desired_goal"]
    assert env.get_wrapper_attr("compute_reward")(*goals, info) == reward
    assert env.render_mode == "rgb_array" and env.render().shape == (32, 32, 3)


def test_it_renders_only_when_asked_and_takes_settings():
    env = make_env(Recipe(f"{FILE}:Slide21", attributes={"speed": 2}))
    env.reset(seed=0)
    assert env.step(2)[0]["observation"] == 1
    assert env.get_wrapper_attr("renders") == 0 and env.metadata["render_fps"] == 12


def test_a_pair_is_not_taken_for_an_observation_and_its_info():
    env = make_env(Recipe(f"{FILE}:Pair21"))
    assert env.reset(seed=0)[0] in env.observation_space


def test_an_unknown_id_is_still_named():
    with pytest.raises(LatentpilotError, match="neither defines nor registers"):
        make_env(Recipe("old_gym_envs:Nothing-v0"))


def test_frames_are_collected_from_its_render(tmp_path):
    collected = control.collect(f"{FILE}:Slide21", tmp_path / "frames", frames=30, settings={"workers": 1})
    frames = Dataset(collected.dataset).frames(np.arange(30))
    assert frames.shape == (30, 32, 32, 3) and len(np.unique(frames, axis=0)) > 3
