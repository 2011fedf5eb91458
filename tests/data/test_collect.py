import importlib.util
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from latentpilot.data import Dataset, EnvPool, LatentpilotError, Recipe, record
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.examples import Reach
from latentpilot.data.envs.explore import Explorer
from latentpilot.data.envs.make import make_env
from latentpilot.data.envs.player import Player


def collect(recipe, out, frames, workers=1, **options):
    with EnvPool(recipe, workers) as pool:
        record(pool, out, frames, **options)
    return Dataset(out)


@pytest.mark.parametrize("terminates", [True, False])
def test_rows_line_up_even_when_the_env_reuses_its_arrays(tmp_path, user_env, terminates):
    dataset = collect(Recipe(user_env("Counter"), {"terminates": terminates}, repeat=2), tmp_path, 16, workers=2)
    steps = [0, 2, 4, 5] * 4
    assert dataset.frames(range(16), "eyes/front")[:, 0, 0, 0].tolist() == steps
    assert dataset.column("sensors/step").ravel().tolist() == steps
    assert dataset.column("terminal").tolist() == [0, 0, 0, terminates] * 4
    repeats = np.array([2, 2, 1, np.nan] * 4)
    np.testing.assert_allclose(dataset.column("reward"), dataset.column("action").ravel() * repeats, rtol=1e-6)


def test_rendered_frames_are_stored_exactly_and_small(tmp_path):
    dataset = collect(Recipe("Pendulum-v1"), tmp_path, 50)
    env = gym.make("Pendulum-v1", render_mode="rgb_array").unwrapped
    env.reset()
    cos, sin, speed = dataset.column("sensors/state")[0]
    env.state = np.array([np.arctan2(sin, cos), speed], float)
    assert np.array_equal(dataset.frames([0])[0], env.render())
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) / 50 < 20_000


def test_a_seed_repeats_but_appending_adds_new_episodes(tmp_path, reach):
    first, second = (collect(Recipe(reach), tmp_path / name, 60, workers=2).frames(range(60)) for name in "ab")
    assert np.array_equal(first, second)
    (killed_writers_draft := tmp_path / "a" / ".shard-0.1.latentpilot-tmp.h5").touch()
    both = collect(Recipe(reach), tmp_path / "a", 60, workers=2, append=True).frames(slice(None))
    assert not killed_writers_draft.exists()
    assert np.array_equal(both[:60], first)
    assert not np.array_equal(both[60], first[0])


def test_envs_registered_here_or_by_a_file_reach_the_workers(tmp_path, user_env):
    gym.register("LocalReach-v0", lambda: Reach(size=20))
    try:
        assert collect(Recipe("LocalReach-v0"), tmp_path / "a", 3).frames([0]).shape == (1, 20, 20, 3)
    finally:
        del gym.registry["LocalReach-v0"]
    assert collect(Recipe(user_env("UserReach-v0")), tmp_path / "b", 3).frames([0]).shape == (1, 24, 24, 3)


@pytest.mark.parametrize(
    ("how", "message"), [("raise", "ZeroDivisionError"), ("die", "exit code 3"), ("hang", "did not answer")]
)
def test_a_failing_env_keeps_the_frames_and_leaves_no_worker(tmp_path, user_env, how, message):
    with pytest.raises(LatentpilotError, match=message):
        collect(Recipe(user_env("Failing"), {"how": how}, timeout=1.5), tmp_path, 1000)
    # A worker hands over every 64 frames, and fails after 150.
    assert len(Dataset(tmp_path)) >= 128
    assert not [child for child in psutil.Process().children() if "envs.process" in " ".join(child.cmdline())]


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.Discrete(5)])
def test_exploration_is_correlated_in_time_and_covers_the_range(space):
    explorer, episodes = Explorer(map_actions(space, Recipe("test")), 0), []
    for _ in range(50):
        explorer.reset()
        episodes.append([explorer.act({}).item() for _ in range(100)])
    actions = np.array(episodes)
    assert np.corrcoef(actions[:, 1:].ravel(), actions[:, :-1].ravel())[0, 1] > 0.5
    assert np.ptp(actions) > 1.9


@pytest.mark.parametrize("wrapped", [False, True])
def test_skipped_drawing_changes_no_frame_or_reward(wrapped):
    pytest.importorskip("Box2D")
    outcomes = []
    for method in (None, "_render"):
        recipe = Recipe("CarRacing-v3", max_episode_steps=18, repeat=4, draw_method=method)
        env = make_env(recipe)
        if wrapped:
            env = gym.wrappers.TransformObservation(env, lambda frame: 255 - frame, env.observation_space)
        player = Player(env, recipe)
        player.reset(0, training=False)
        # The dashboard's score may be a step ahead in a frame that is drawn late.
        outcomes.append(
            [(player.step(np.array([0, 1, -1])), player.observe()["image"][:84].tobytes()) for _ in range(5)]
        )
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][-1][0].episode.length == 18


def test_training_rules_never_reach_evaluation(user_env, reach):
    for training, lengths in ((True, (3, False)), (False, (20, True))):
        impatient, endless = Recipe(reach, patience=3), Recipe(user_env("Counter"), endless=True)
        ends = []
        for recipe in (impatient, endless):
            player = Player(make_env(recipe), recipe)
            player.reset(0, training)
            while not (outcome := player.step(np.zeros(player.describe().actions.axes))).episode:
                pass
            ends.append(outcome)
        assert (ends[0].episode.length, ends[1].terminated) == lengths


@pytest.mark.parametrize(("training", "paid", "length"), [(True, [1.5] * 3, 6), (False, [2.0] * 10, 20)])
def test_a_cut_and_a_cap_apply_only_in_training_and_leave_the_return_true(reach, training, paid, length):
    recipe = Recipe(reach, {"sparse": True}, repeat=2, cut=3, reward_cap=1.5)
    player = Player(make_env(recipe), recipe)
    player.reset(0, training)
    player.env.unwrapped.hand = player.env.unwrapped.target
    outcomes = [player.step(np.zeros(2)) for _ in paid]
    assert [outcome.reward for outcome in outcomes] == paid
    assert outcomes[-1].episode[:2] == (length, length) and not outcomes[-1].terminated


def test_a_script_needs_no_main_guard_no_torch_and_no_close(tmp_path, reach):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom latentpilot import control, data\n"
        f"control.collect({reach!r}, {str(tmp_path / 'frames')!r}, frames=5, settings={{'workers': 1}})\n"
        f"pool = data.EnvPool(data.Recipe({reach!r}), 1)\nprint('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60).stdout == "False\n"


def test_dm_control_renders_headless_after_the_script_has_imported_it(tmp_path):
    if not importlib.util.find_spec("dm_control"):
        pytest.skip("needs the dm-control extra")
    script = (
        "import shimmy; from latentpilot import control; "
        f"control.collect('dm_control/cheetah-run-v0', {str(tmp_path)!r}, frames=10, settings={{'workers': 1}})"
    )
    bare = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    subprocess.run([sys.executable, "-c", script], check=True, env=bare)
    assert Dataset(tmp_path).frames(range(10)).std(0).max() > 10
