import json
import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
from real_envs import MAX_CHANGE, NEUTRAL, PATIENCE, Robot, until

from latentpilot.data import Dataset, EnvPool, LatentpilotError, Recipe, record
from latentpilot.data.checks.examine import check_start
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.examples.puck import Puck
from latentpilot.data.envs.explore import explorer_for
from latentpilot.data.realtime.limit import Limit

FULL = np.ones(2, np.float32)
PEDALS = gym.spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))


@pytest.fixture
def robot(tmp_path):
    return Robot(tmp_path)


def push(pool, count=1):
    for _ in range(count):
        pool.step(0, FULL)
        outcome = pool.receive(0).outcome
    return outcome


def start(pool):
    pool.reset(0, 7, training=True)
    pool.receive(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"neutral": None}, "--neutral"),
        ({"hz": None}, "--hz"),
        ({"neutral": "hold"}, "env.home"),
        ({"noops": 3}, "env.noops"),
    ],
)
def test_what_is_unsafe_is_refused_before_the_env_is_made(robot, changes, message):
    with pytest.raises(LatentpilotError, match=message):
        EnvPool(robot.recipe(**changes))
    assert robot.log() == []


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        (PEDALS, {"neutral": (0, 0)}, "has 2 values"),
        (PEDALS, {"neutral": (0, -1, 0)}, "not an action"),
        (PEDALS, {"neutral": (0, np.nan, 0)}, "not an action"),
        (PEDALS, {"neutral": (0, 0, 0), "max_change": (1, 1)}, "one value, or 3"),
        (PEDALS, {"neutral": (0, 1, 1), "max_change": 1, "action_matrix": ((1, 0), (0, 1), (0, -1))}, "cannot give"),
        (gym.spaces.Discrete(3), {"neutral": (0.5,)}, "whole numbers"),
        (gym.spaces.Discrete(3), {"neutral": (0,), "max_change": 1}, "continuous"),
    ],
)
def test_values_that_do_not_fit_the_env_are_refused(space, changes, message):
    recipe = Recipe("Car", **changes)
    with pytest.raises(LatentpilotError, match=message):
        Limit(map_actions(space, recipe), recipe)


@pytest.mark.parametrize("matrix", [None, ((1, 0), (0, 1), (0, -0.5))])
def test_the_limit_is_in_the_envs_units_and_lets_every_choice_be_reached(matrix):
    recipe = Recipe("Car", neutral=(0, 0, 0.25), max_change=(0.3, 0.1, 0.05), action_matrix=matrix)
    actions = map_actions(PEDALS, recipe)
    limit, sent = Limit(actions, recipe), [recipe.neutral]
    for wish in np.random.default_rng(0).uniform(-1, 1, (20, actions.axes)):
        sent += [actions.to_env(limit(wish)) for _ in range(30)]
        np.testing.assert_allclose(limit.last, wish, atol=1e-6)
    np.testing.assert_allclose(np.abs(np.diff(sent, axis=0)).max(0), recipe.max_change, atol=1e-6)


def test_exploration_is_smooth_and_still_covers_the_range():
    def play(recipe):
        explorer, episodes = explorer_for(map_actions(PEDALS, recipe), recipe, 0), []
        for _ in range(20):
            explorer.reset()
            episodes.append([explorer.act({}) for _ in range(100)])
        return np.array(episodes)

    usual, smooth = play(Recipe("Car")), play(Recipe("Car", realtime=True, hz=20, neutral=(0, 0, 0)))
    assert np.abs(np.diff(smooth, axis=1)).mean() < np.abs(np.diff(usual, axis=1)).mean() / 3
    assert np.abs(smooth[:, 0] - [0, -1, -1]).max() <= 0.5
    assert np.quantile(smooth, 0.05) < -0.7 and np.quantile(smooth, 0.95) > 0.7


def test_the_example_refuses_a_second_instance(tmp_path):
    with Puck(tmp_path.name), pytest.raises(RuntimeError, match="in use"):
        Puck(tmp_path.name)
    Puck(tmp_path.name).close()


def test_checks_and_collection_share_one_safe_env_and_record_what_was_applied(robot, tmp_path):
    with EnvPool(robot.recipe(observe=("info/volts",), repeat=2), workers=4) as pool:
        check_start(pool, 0)
        done = record(pool, tmp_path / "frames", 60)
        assert robot.actions()[-1] == NEUTRAL
    robot.assert_safe()
    sent = iter(robot.actions())
    recorded = [row for row in Dataset(done.dataset).column("action").tolist() if not np.isnan(row).any()]
    assert len(recorded) > 50 and all(row in sent for row in recorded)
    # A loaded machine can only make steps slower.
    times = [at for event, value, at in robot.log() if event == "step" and value != NEUTRAL]
    assert times[-1] - times[0] > 0.9 * len(times) / 200
    assert done.timing.steps == pool.env_steps > 100


def test_stalls_of_the_policy_and_the_camera_stop_the_env(robot):
    with EnvPool(robot.recipe(frozen_seconds=0.02, stall_seconds=1)) as pool:
        start(pool)
        push(pool, 3)
        until(lambda: robot.moves() and robot.actions()[-1] == NEUTRAL)
        applied = push(pool).applied
        assert (applied.action.tolist(), applied.late_steps, applied.stalls) == (NEUTRAL, 1, 1)

        start(pool)
        with robot.fault("hang"):
            before = len(robot.actions())
            pool.step(0, FULL)
            until(lambda: len(robot.actions()) >= before + 2)
            assert robot.actions()[-1] == NEUTRAL
        pool.receive(0)

        start(pool)
        with robot.fault("freeze"):
            push(pool, 12)
            assert robot.actions()[-3:] == [NEUTRAL] * 3
        assert push(pool, 3).applied.action.tolist() != NEUTRAL

        pool.step(0, np.float32([1, np.nan]))
        assert pool.receive(0).outcome.applied.action.tolist() == NEUTRAL
    assert pool.timing.stalls >= 2
    robot.assert_safe()


def test_hold_repeats_the_last_action_and_starts_from_home(robot):
    with EnvPool(robot.recipe(neutral="hold", home=(-1, -1), stall_seconds=PATIENCE)) as pool:
        for _ in range(2):
            start(pool)
            push(pool, 2)
    first, second = ([-1 + count * MAX_CHANGE] * 2 for count in (1, 2))
    assert robot.actions() == [first, second, second] * 2


def test_an_env_that_will_not_take_the_neutral_action_is_not_reset(robot, capfd):
    with EnvPool(robot.recipe(stall_seconds=PATIENCE)) as pool:
        start(pool)
        push(pool)
        (robot.folder / "deaf").touch()
        with pytest.raises(LatentpilotError, match="may still be moving"):
            start(pool)
    assert [event for event, *_ in robot.log()] == ["make", "reset", "step", "close"]
    assert "may still be moving" in capfd.readouterr().err


@pytest.mark.parametrize("ending", ["SIGINT SIGINT", "SIGKILL"])
def test_the_env_is_left_at_rest_when_the_command_gets_no_time(robot, tmp_path, ending):
    with robot.command("collect", "--out", tmp_path / "frames") as process:
        robot.move_on(10)
        # With the camera stuck, the first signal cannot end the command before the second comes.
        with robot.fault("hang"):
            for name in ending.split():
                time.sleep(0.1)
                os.killpg(process.pid, getattr(signal, name))
            until(lambda: robot.actions()[-1] == NEUTRAL)
        process.communicate(timeout=PATIENCE)
    assert process.returncode in (130, -signal.SIGKILL)
    robot.assert_safe()


def test_doctor_never_replays_a_real_env(robot):
    with robot.command("doctor", hz=20) as process:
        result = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert result["faults"] == [] and "not tested" in result["notes"][0]
    assert result["timing"]["steps"] == result["env_steps"] > 0
    robot.assert_safe()
