"""An env may be built, seeded and ended in its own way, and leaves nothing behind."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import guest_envs
import numpy as np
import psutil
import pytest
from real_envs import until

from latentpilot.data import Dataset, EnvPool, LatentpilotError, Recipe, make_env, record
from latentpilot.data.envs.player import LONGEST, Player


def guest(name, arguments=None, **settings):
    return Recipe(f"{guest_envs.__file__}:{name}", arguments or {}, **settings)


def collect(recipe, out, frames=30):
    with EnvPool(recipe, 1) as pool:
        return Dataset(record(pool, out, frames).dataset)


def finish(recipe, training=False, choose=lambda player: np.zeros(2)):
    player = Player(make_env(recipe), recipe)
    player.reset(0, training)
    while not (outcome := player.step(choose(player))).episode:
        player.observe()
    return outcome


@pytest.mark.parametrize("real_time", [{}, {"realtime": True, "hz": 1000, "neutral": (0, 0, 5, 0)}])
def test_a_nested_action_is_recorded_as_it_was_applied(tmp_path, real_time):
    dataset = collect(guest("Gripper", **real_time), tmp_path, 20)
    assert dataset.actions.nested(dataset.column("action")[0]) in guest_envs.Gripper().action_space
    assert set(dataset.column("action")[:, 2]) <= {4, 5, 6} and dataset.column("action")[:, :2].std() > 0
    # A real env's reward also holds those of its neutral steps.
    assert real_time or dataset.column("action")[:, 2].tolist() == dataset.column("reward").tolist()


def test_a_pillow_image_is_a_frame_and_a_state_may_vary_in_length(tmp_path, capsys):
    dataset = collect(guest("Rendered", {"mode": "P"}), tmp_path)
    assert dataset.frames([0]).shape == (1, 32, 32, 3) and np.median(dataset.frames([0])) == 40
    assert np.isfinite(dataset.column("sensors/hand")).all() and "sensors/seen" not in dataset.columns
    assert capsys.readouterr().err.count("its rendered frame is the camera") == 1


@pytest.mark.parametrize(("placeholder", "stack", "shape"), [((2,), 1, ()), ((64, 64, 3), 1, ()), ((2,), 2, (2,))])
def test_spaces_are_read_after_the_first_reset(placeholder, stack, shape):
    recipe = guest("LateSpace", {"placeholder": placeholder}, stack=stack)
    schema, actions, *_ = Player(make_env(recipe), recipe).describe()
    assert (schema.rendered, schema.cameras["image"].shape, actions.kind) == (False, (*shape, 32, 32, 3), "box")


def test_global_generators_are_seeded_for_each_episode():
    def starts(worker, seed):
        pool.reset(worker, seed, training=True)
        found = [pool.receive(worker).view.observation["image"].copy()]
        while len(found) < 3:
            pool.step(worker, np.zeros(2))
            if (reply := pool.receive(worker)).last:
                found.append(reply.view.observation["image"].copy())
        # One channel shows NumPy's draw, and one Python's.
        return [frame[..., channel].tobytes() for frame in found for channel in (0, 1)]

    with EnvPool(guest("GlobalRandom"), 2) as pool:
        first, second, again = starts(0, 1), starts(1, 2), starts(1, 1)
    assert first == again and len({*first, *second}) == 12


def running(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL", "hang SIGKILL", "crash"])
def test_an_envs_children_get_ordinary_signals_and_end_with_the_command(tmp_path, ending):
    words = [guest("Simulator").id, "--env-arg", f"folder={tmp_path}", "--workers", "1", "--frames", "100000"]
    line = [sys.executable, "-m", "latentpilot.cli", "collect", *words, "--out", tmp_path / "frames", "--json"]
    with subprocess.Popen(line, process_group=0, stdout=subprocess.PIPE) as command:
        until(lambda: (tmp_path / "pids").exists() or command.poll())
        pids = json.loads((tmp_path / "pids").read_text())
        # The shell has the orphan ignore Ctrl-C, and Python has a fork ignore SIGPIPE.
        statuses = [Path(f"/proc/{pid}/status").read_text().splitlines() for pid in pids[:3]]
        for event in ending.split():
            os.killpg(command.pid, getattr(signal, event)) if event.isupper() else (tmp_path / event).touch()
        output = command.communicate()[0]
    masks = [int(line.split()[1], 16) for status in statuses for line in status if line[:6] in ("SigIgn", "SigBlk")]
    assert not any(mask >> (number - 1) & 1 for mask in masks for number in (signal.SIGINT, signal.SIGTERM))
    until(lambda: not any(map(running, pids)))
    if ending == "SIGINT":
        assert json.loads(output)["interrupted"] and len(Dataset(tmp_path / "frames")) >= 64
    assert ending != "crash" or b"exit code 3" in output


def test_an_env_that_starts_only_once_points_to_one_worker(tmp_path):
    for hinted in (True, False):
        with pytest.raises(LatentpilotError, match="FileExistsError") as caught:
            EnvPool(guest("OneClient", {"port": str(tmp_path / "port")}), 2)
        assert ("--workers 1" in str(caught.value)) == hinted


def test_a_relative_import_points_to_the_packages_name(tmp_path):
    (tmp_path / "robot").mkdir()
    (tmp_path / "robot" / "arm.py").write_text("from . import motors")
    with pytest.raises(LatentpilotError, match=r"package\.module:Class, such as robot\.arm:Class"):
        make_env(Recipe(f"{tmp_path}/robot/arm.py:Arm"))


def test_a_wrappers_class_is_an_env(tmp_path):
    (tmp_path / "task.py").write_text("""
import gymnasium
from latentpilot.data.envs.examples import Reach

class Small(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Reach(size=16))
""")
    assert make_env(Recipe(f"{tmp_path}/task.py:Small")).reset()[0].shape == (16, 16, 3)


def test_building_an_env_leaves_the_callers_process_as_it_was(tmp_path, monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delitem(sys.modules, "mujoco", raising=False)
    (tmp_path / "its_sibling.py").write_text("from latentpilot.data.envs.examples import Reach")
    (tmp_path / "task.py").write_text("from its_sibling import Reach")
    before = list(sys.path), dict(os.environ)
    make_env(Recipe(f"{tmp_path}/task.py:Reach"))
    assert (sys.path, dict(os.environ)) == before


def test_a_mujoco_env_renders_in_the_callers_process_without_a_display():
    if not importlib.util.find_spec("mujoco"):
        pytest.skip("needs the mujoco extra")
    script = "from latentpilot.data import Recipe, make_env\n"
    script += "env = make_env(Recipe('Reacher-v5')); env.reset(); print(env.render().std())"
    bare = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=bare)) > 10


@pytest.mark.parametrize(("asked", "length"), [(None, 30), (10, 10), (50, 50)])
def test_the_time_limit_that_is_asked_for_overrules_a_factorys(asked, length):
    recipe = guest("limited", max_episode_steps=asked)
    assert finish(recipe).episode.length == Player(make_env(recipe), recipe).describe().time_limit == length


@pytest.mark.parametrize(
    ("arguments", "limit", "training", "length", "cut"),
    [
        ({}, None, False, 507, True),
        ({}, None, True, 507, True),
        ({}, 900, False, 900, False),
        ({"wanders": True}, None, False, LONGEST, True),
        ({"pay": -1.0}, None, True, LONGEST, True),
        ({"pay": -1.0}, LONGEST + 5, False, LONGEST + 5, False),
    ],
)
def test_only_an_episode_that_goes_nowhere_is_cut_off(arguments, limit, training, length, cut):
    outcome = finish(guest("Unending", arguments, max_episode_steps=limit), training)
    assert (outcome.episode.length, outcome.cut, outcome.terminated) == (length, cut, False)


def test_checking_an_observation_does_not_hasten_the_cut():
    def check(player):
        assert not player.breaches()
        return np.zeros(2)

    assert finish(guest("Unending"), choose=check).episode.length == 507


def test_an_env_that_never_ends_is_pointed_out_early(capsys):
    with EnvPool(guest("Unending", {"pay": 1.0}), 1) as pool:
        pool.reset(0, 0, training=True)
        while pool.receive(0) and pool.env_steps < 1100:
            pool.step(0, np.zeros(2))
    assert capsys.readouterr().err.count("--max-episode-steps") == 1


def test_breakout_is_soon_cut_off_if_the_ball_is_never_served():
    pytest.importorskip("ale_py")
    limits = []

    def chase_the_walls(player):
        limits.append(player.describe().time_limit)
        return np.array([2 + len(limits) // 20 % 2])

    outcome = finish(Recipe("ALE/Breakout-v5"), choose=chase_the_walls)
    assert outcome.cut and outcome.episode.length < 1500 and limits[0] == 27_000
