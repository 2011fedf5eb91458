import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from latentpilot import control
from latentpilot.cli.commands import app
from latentpilot.data import Dataset
from latentpilot.data.checks.examine import check_start, examine
from latentpilot.data.envs.pool import EnvPool
from latentpilot.data.envs.recipe import Recipe
from latentpilot.data.errors import LatentpilotError

ROOM = f"{Path(__file__).parents[1] / 'faulty_envs.py'}:Room"


def room(quirks, **more):
    return {"env.args.quirks": quirks, "workers": 1, **more}


def kinds(result):
    return sorted(fault.kind for fault in result.faults)


@pytest.fixture(scope="module")
def encoder_of(tmp_path_factory):
    @cache
    def train(quirks):
        folder = tmp_path_factory.mktemp("encoder")
        control.collect(ROOM, folder / "frames", frames=200, settings=room(quirks))
        return control.train_ae(folder / "frames", folder / "room.safetensors", steps=10, device="cpu").encoder

    return train


@pytest.mark.parametrize(
    ("quirks", "expected", "stops_with"),
    [
        ("black", ["black"], "is black"),
        ("white", ["black"], "one flat colour"),
        ("blacks_out", ["black"], "is black"),
        ("dead_wrist", ["black"], '"dead_wrist"'),
        ("frozen", ["frozen"], "is frozen"),
        ("nan_reward", ["reward"], "reward of nan"),
        ("black+nan_reward", ["black", "reward"], "reward of nan"),
        ("nan_sensor", ["values"], "NaN"),
        ("wrong_dtype", ["dtype"], "gave float32"),
        ("wrong_shape", ["shape"], r"\(16, 16, 3\)"),
        ("black_steps", ["black"], None),
        ("unscaled", ["black"], None),
        ("stale", ["frozen"], None),
        ("freezes", ["frozen"], None),
        ("noise", ["noise"], None),
        ("float+overflow+double", ["dtype", "values"], None),
        ("wild_sensor", ["values"], None),
        ("deaf", ["actions"], None),
        ("raises", ["error"], None),
    ],
)
def test_each_fault_is_named_and_only_certain_ones_stop_a_run(quirks, expected, stops_with):
    with EnvPool(Recipe(ROOM, {"quirks": quirks}), 1) as pool:
        if stops_with:
            with pytest.raises(LatentpilotError, match=f"(?s){stops_with}.*checks=false"):
                check_start(pool, 0)
        else:
            check_start(pool, 0)
        assert kinds(examine(pool, 0)) == expected


@pytest.mark.parametrize(
    ("quirks", "length"),
    [
        ("one_dot+grainy", 30),
        ("desired_goal", 30),
        ("late", 500),
        ("title", 500),
        ("fade", 500),
        ("cue", 1),
    ],
)
def test_healthy_envs_that_look_odd_are_not_accused(quirks, length):
    with EnvPool(Recipe(ROOM, {"quirks": quirks, "length": length}), 1) as pool:
        check_start(pool, 0)
        assert kinds(examine(pool, 0)) == []


def test_an_env_that_ignores_its_seed_gets_a_note():
    result = control.doctor(ROOM, settings=room("unseeded"))
    assert not result.faults
    assert "not tested" in result.notes[0]


@pytest.mark.parametrize(
    ("env", "needs"),
    [
        ("CarRacing-v3", "Box2D"),
        ("PongNoFrameskip-v4", "ale_py"),
        ("dm_control/ball_in_cup-catch-v0", "dm_control"),
    ],
)
def test_real_envs_are_healthy(env, needs):
    pytest.importorskip(needs)
    result = control.doctor(env)
    assert (result.faults, result.notes) == ([], [])


@pytest.mark.parametrize("quirks", ["", "empty_mask"])
def test_the_start_check_takes_two_steps_of_a_healthy_env(quirks):
    with EnvPool(Recipe(ROOM, {"quirks": quirks}), 1) as pool:
        check_start(pool, 0)
        assert pool.env_steps == 2


def test_the_start_check_passes_a_picture_that_only_a_reset_swaps():
    with EnvPool(Recipe(ROOM, {"quirks": "cue", "length": 1000}), 1) as pool:
        for seed in range(20):
            check_start(pool, seed)


@pytest.mark.parametrize(
    ("trained_on", "live", "expected"),
    [
        ("", "grainy", []),
        ("symmetric", "symmetric", []),
        ("one_dot", "one_dot", []),
        ("depth", "depth", []),
        ("", "bgr", ["bgr"]),
        ("", "upside_down", ["flipped"]),
        ("", "mirror+bgr", ["bgr", "flipped"]),
        ("", "elsewhere", ["scene"]),
        ("", "small", ["format"]),
        ("", "float", ["format"]),
        ("float", "float+times_255", ["range"]),
        ("float+times_255", "float", ["range"]),
        ("float", "float+signed", ["range", "values"]),
    ],
)
def test_live_frames_are_held_against_the_encoder(encoder_of, trained_on, live, expected):
    assert kinds(control.doctor(ROOM, encoder_of(trained_on), settings=room(live))) == expected


def test_commands_refuse_a_black_env_and_write_nothing(encoder_of, tmp_path):
    out, settings = tmp_path / "out", room("black")
    for command in (
        lambda: control.collect(ROOM, out, settings=settings),
        lambda: control.train_agent(ROOM, encoder_of(""), out, settings=settings),
        lambda: control.run(ROOM, out, settings=settings),
    ):
        with pytest.raises(LatentpilotError, match="is black"):
            command()
        assert not list(out.glob("*"))
    assert control.collect(ROOM, out, frames=5, settings=room("black", checks=False)).frames == 5


def test_checking_leaves_the_recorded_frames_as_they_are(tmp_path):
    folders = [
        control.collect(ROOM, tmp_path / str(on), frames=40, settings=room("", checks=on)).dataset
        for on in (True, False)
    ]
    np.testing.assert_array_equal(*(Dataset(folder).frames(slice(None)) for folder in folders))


def test_run_counts_the_checks_steps_within_its_budget(encoder_of, tmp_path):
    settings = room("title", **{"env.args.length": 130, "agent.evaluations": 1})
    result = control.run(ROOM, tmp_path, encoder=encoder_of(""), steps=400, episodes=1, device="cpu", settings=settings)
    assert result.env_steps == 400
    assert result.eval_steps % 130 == 0


def test_the_command_prints_each_fix_and_fails():
    result = CliRunner().invoke(app, ["doctor", ROOM, "--env-arg", "quirks=deaf"])
    assert result.exit_code == 1
    assert "Fault (actions)" in result.stdout
    assert "Fix: " in result.stdout
    result = CliRunner().invoke(app, ["doctor", ROOM, "--json"])
    assert (result.exit_code, json.loads(result.stdout)["faults"]) == (0, [])


def test_checking_needs_no_torch(tmp_path):
    script = (
        "import sys; from latentpilot import control; "
        "control.doctor(sys.argv[1]); control.collect(sys.argv[1], sys.argv[2], frames=5, settings={'workers': 1}); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, ROOM, tmp_path / "frames"], check=True)
