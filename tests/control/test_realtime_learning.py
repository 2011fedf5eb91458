import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from real_envs import MAX_CHANGE, NEUTRAL, PATIENCE, Robot, until
from replays import assert_rows_match_frames, saved_replay

from latentpilot import control
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.control.config.resolve import resolve
from latentpilot.control.learners.build import choose_algorithm
from latentpilot.data import Dataset, LatentpilotError
from latentpilot.data.envs.actions import ActionMap
from latentpilot.data.envs.examples.puck import Puck

LEARNING = ["--steps", 10**6, "--set", "sac.learning_starts=10", "--set", "sac.hidden=[16]", "--device", "cpu"]


def start_learning(robot, out):
    until((out / "agent" / "progress.csv").exists)
    robot.move_on(30)


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A run that Ctrl-C ended, after its learner had been frozen for a while."""
    robot = Robot(tmp_path_factory.mktemp("robot"))
    out = robot.folder / "run"
    with robot.command("run", "--out", out, "--frames", 40, "--set", "run.ae_steps=3", *LEARNING) as process:
        start_learning(robot, out)
        process.send_signal(signal.SIGSTOP)
        before = len(robot.moves())
        with suppress(AssertionError):
            robot.move_on(50)
        unattended = len(robot.moves()) - before
        process.send_signal(signal.SIGCONT)
        robot.move_on(150)
        os.killpg(process.pid, signal.SIGINT)
        result = json.loads(process.communicate(timeout=PATIENCE)[0])
    robot.assert_safe()
    return {"out": out, "result": result, "code": process.returncode, "sent": robot.actions(), "moves": unattended}


def test_ctrl_c_leaves_the_env_at_rest_and_keeps_the_agent(interrupted):
    assert interrupted["sent"][-1] == NEUTRAL and interrupted["code"] == 130
    assert interrupted["result"]["timing"]["steps"] > 200
    assert control.load_agent(interrupted["out"]).interface.recipe.neutral == tuple(NEUTRAL)


def test_driving_goes_on_while_the_learner_stands_still(interrupted):
    assert interrupted["moves"] >= 50


def test_the_replay_holds_the_actions_that_were_applied(interrupted):
    replay = saved_replay(interrupted["out"] / "agent")
    rows, saved = replay.reached(), load_snapshot(interrupted["out"] / "agent" / "checkpoint.safetensors")
    sent = iter(interrupted["sent"])
    assert len(rows) > replay.recorded + 30 and saved["learner"]["counters"]["_n_updates"] > 0
    assert all(any(np.allclose(held, action, atol=1e-6) for action in sent) for held in replay.actions[rows])
    np.testing.assert_array_equal(replay.inputs[rows, -2:], replay.actions[rows])


def test_the_encoder_is_refreshed_between_a_real_envs_episodes(tmp_path):
    robot, out = Robot(tmp_path), tmp_path / "run"
    sets = "run.ae_steps=40", "run.drift_db=always", "agent.evaluations=2", "agent.eval_episodes=1", "sac.hidden=[16]"
    words = [word for each in sets for word in ("--set", each)]
    with robot.command("run", "--out", out, "--frames", 20, "--steps", 300, "--device", "cpu", *words) as process:
        result = json.loads(process.communicate(timeout=3 * PATIENCE)[0])
    assert result["rounds"] == 2 and len(assert_rows_match_frames(out / "agent")) > 200
    robot.assert_safe()


@pytest.mark.parametrize(("ending", "algo"), [("SIGTERM", "sac"), ("exception", "td3")])
def test_other_endings_of_a_run_leave_the_env_at_rest(interrupted, tmp_path, ending, algo):
    robot, out = Robot(tmp_path), tmp_path / "run"
    words = ["--out", out, "--encoder", interrupted["result"]["encoder"], "--algo", algo]
    with robot.command("run", *words, *(str(word).replace("sac.", f"{algo}.") for word in LEARNING)) as process:
        start_learning(robot, out)
        process.terminate() if ending == "SIGTERM" else (tmp_path / "raise").touch()
        output, errors = process.communicate(timeout=PATIENCE)
    assert "Traceback" not in errors
    assert json.loads(output)["interrupted"] if ending == "SIGTERM" else "too hot" in json.loads(output)["error"]
    robot.assert_safe()


def test_evaluating_needs_no_options_repeated(interrupted, tmp_path):
    robot = Robot(tmp_path)
    settings = {"env.args.folder": str(tmp_path)}
    result = control.evaluate(interrupted["out"], env=robot.id, episodes=2, settings=settings)
    assert result.timing.steps == sum(result.lengths) and robot.moves()
    robot.assert_safe()


def test_act_applies_the_limit(interrupted, tmp_path):
    agent = control.load_agent(interrupted["out"])
    agent.policy.layers[-1][1].fill_(100)
    with Puck(tmp_path.name) as env:
        frame = env.reset()[0]
    for _ in range(2):
        agent.reset()
        ramp = [agent.act(frame) for _ in range(14)]
        np.testing.assert_allclose(ramp, np.minimum(1, NEUTRAL + MAX_CHANGE * np.arange(1, 15)[:, None]), atol=1e-6)


def test_only_algorithms_with_a_replay_learn_in_real_time():
    def choose(kind, **agent):
        settings = resolve("Car", overrides={"env.realtime": True}, agent=agent)
        return choose_algorithm(settings, ActionMap(kind, (1,), "float32", (0,), (1,)))

    assert (choose("box"), choose("discrete")) == ("sac", "dqn")
    for kind, agent in ("box", {"algo": "ppo"}), ("box", {"her": True}), ("box", {"sde": True}), ("multi_discrete", {}):
        with pytest.raises(LatentpilotError, match=r"real ?time"):
            choose(kind, **agent)


@pytest.fixture
def screen():
    """The environment of a program on a virtual X screen."""
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("Xvfb and xdotool are needed")
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-noreset"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}", "SDL_VIDEODRIVER": "x11"}
        finally:
            server.terminate()


def test_teleop_follows_real_keys_and_lets_go(interrupted, screen, tmp_path):
    def xdotool(*words):
        done = subprocess.run(["xdotool", *words], env=screen, capture_output=True, timeout=PATIENCE, check=True)
        return done.stdout.decode().split()

    def settles_at(action):
        before = len(robot.actions())
        until(lambda: robot.actions()[before:][-3:] == [action] * 3)

    robot = Robot(tmp_path)
    words = ["--out", tmp_path / "frames", "--teleop", "--encoder", interrupted["result"]["encoder"]]
    with robot.command("collect", *words, hz=50, env=screen) as process:
        settles_at(NEUTRAL)
        window = xdotool("search", "--onlyvisible", "--pid", str(process.pid))[0]
        xdotool("windowfocus", "--sync", window)
        assert not robot.moves()
        xdotool("keydown", "Right", "keydown", "Down")
        settles_at([1, -1])
        xdotool("keyup", "Down")
        settles_at([1, NEUTRAL[1]])
        xdotool("keyup", "Right")
        settles_at(NEUTRAL)

        xdotool("keydown", "Up")
        robot.move_on(3)
        # Focus goes to no window, with the key still down.
        xdotool("windowfocus", "0")
        settles_at(NEUTRAL)
        xdotool("keyup", "Up", "windowfocus", "--sync", window, "key", "Escape")
        result = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert process.returncode == 0
    assert [1, -1] in Dataset(result["dataset"]).column("action").tolist()
    robot.assert_safe()


def test_teleop_without_a_screen_is_refused_before_the_env_is_made(tmp_path):
    robot, env = Robot(tmp_path), os.environ | {"SDL_VIDEODRIVER": "dummy"}
    with robot.command("collect", "--out", tmp_path / "frames", "--teleop", env=env) as process:
        assert "needs a screen" in json.loads(process.communicate(timeout=PATIENCE)[0])["error"]
    assert robot.log() == []
