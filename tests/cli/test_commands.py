import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from latentpilot.ae import load_encoder
from latentpilot.cli.commands import app
from latentpilot.control import load_agent
from latentpilot.data import Dataset

COMMAND = [sys.executable, "-m", "latentpilot.cli"]


def workers(line, count):
    """train-ae plays no env, so it refuses them."""
    return [] if line.startswith("train-ae") else ["--set", f"workers={count}"]


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_each_command_names_a_next_one_that_works(tmp_path, reach, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, seen = ["collect", reach, "--out", "my frames; 1", "--frames", 60, "--workers", 1], []
    budgets = {"train-ae": ["--steps", 3], "train-agent": ["--steps", 50, "--workers", 1], "evaluate": ["--workers", 1]}
    while words:
        seen.append(words[0])
        result = invoke(*words, *budgets.get(words[0], []))
        assert result.exit_code == 0, result.output
        words = shlex.split(result.stdout.partition("Next: latentpilot")[2])
    assert seen == ["collect", "train-ae", "train-agent", "evaluate", "evaluate"]
    assert "Wrote video: episode.mp4" in result.stdout


def test_json_is_one_object_even_when_the_env_prints(tmp_path, user_env):
    words = ["run", user_env("Chatty"), "--steps", "200", "--workers", "1", "--set", "run.ae_steps=3", "--json"]
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, cwd=tmp_path, check=True)
    result = json.loads(done.stdout)
    assert result["env_steps"] == 200 and result["mean_return"] < 0 < result["seconds"]
    assert "hello from C" in done.stderr and "\x1b" not in done.stderr
    assert (tmp_path / "runs" / "Chatty" / "agent" / "policy.safetensors").exists()


def test_evaluate_says_what_it_played(user_env):
    words = "evaluate", Path(__file__).parents[1] / "samples/format1/agent", "--episodes", 1
    assert "Reach-v0 size=16, with a time limit of 7 steps." in invoke(*words, "--max-episode-steps", 7).stdout
    endless = invoke(*words, "--env", user_env("Endless")).stdout
    assert "with no time limit." in endless and "were cut off: 1." in endless


def test_a_terminal_gets_a_bar(tmp_path, reach):
    ours, theirs = pty.openpty()
    words = ["collect", reach, "--out", tmp_path, "--frames", "50", "--workers", "1"]
    subprocess.run([*COMMAND, *words], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"})
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "━" in shown and "left" in shown and "50 frames" in shown


@pytest.mark.parametrize(
    "name", ["run", "collect", "import", "train-ae", "train-agent", "evaluate", "inspect", "doctor", "export"]
)
def test_help_has_examples(name):
    assert f"latentpilot {name} " in invoke(name, "--help").stdout.partition("Examples:")[2]


def test_help_imports_nothing_heavy():
    script = "import sys, latentpilot.cli; print({'torch', 'numpy', 'gymnasium'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("collect Pendulm-v1 --out {out}", "Unknown env Pendulm-v1"),
        ("collect nowhere.py:Env --out {out}", "nowhere.py does not exist"),
        ("collect {envs}Nothing --out {out}", "neither defines nor registers"),
        ("collect {envs}Unbounded --out {out}", "unbounded actions"),
        ("collect {envs}Blind --out {out}", "no image in its observation"),
        ("collect {reach} --out {out} --env-arg colour=red", "unexpected keyword argument 'colour'"),
        ("collect {reach} --out {run.dataset}", "--force"),
        ("collect {reach} --out {run.dataset} --append --env-arg size=24", "24x24 RGB"),
        ("collect {reach} --out {out} --config nowhere.toml", "nowhere.toml: No such file"),
        ("collect {reach} --out {out} --set gamma", "KEY=VALUE"),
        ("train-ae {empty} --out {out}", "holds no recorded frames"),
        ("train-ae {run.dataset} --out {run.encoder}", "--force"),
        ("train-ae {run.dataset} --out {out} --crop 1,2", "TOP,BOTTOM,LEFT,RIGHT"),
        ("train-ae {run.dataset} --out {out} --device warp", "device warp cannot be used"),
        ("train-ae {run.dataset} --out {out} --minutes 0", "ae.minutes is not valid"),
        ("train-agent Pendulum-v1 --encoder {run.encoder} --out {out}", "trained on 32x32 RGB"),
        ("train-agent {reach} --encoder {run.encoder} --out {out} --algo sac --env-arg discrete=True", "--algo ppo"),
        ("run {reach} --out {run.agent.parent}", "--force"),
        ("run {reach} --out {out} --video play.txt", ".mp4"),
        ("evaluate {run.dataset}", "not an agent's folder"),
        ("evaluate {run.agent} --env {reach} --env-arg discrete=true", "other actions"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(tmp_path, reach_run, reach, user_env, line, message):
    names = {"out": tmp_path / "out", "empty": tmp_path, "run": reach_run, "reach": reach, "envs": user_env("")}
    result = invoke(*(word.format(**names) for word in line.split()), *workers(line, 1), "--json")
    assert result.exit_code == 1
    assert message in json.loads(result.stdout)["error"]
    assert result.stderr.count("error:") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("Box2D", "collect CarRacing-v3 --out frames", "box2d"),
        ("ale_py", "collect ALE/Pong-v5 --out frames", "atari"),
        ("mujoco", "collect Reacher-v5 --out frames", "mujoco"),
        ("av", "run Pendulum-v1 --video play.mp4", "video"),
    ],
)
def test_a_missing_extra_gives_the_install_command(tmp_path, module, line, extra):
    (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError({module!r})")
    done = subprocess.run([*COMMAND, *line.split(), "--workers", "1"], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert f'pip install ".[{extra}]"' in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("line", "opens"),
    [
        ("collect {reach} --frames 99999999", Dataset),
        ("train-ae {run.dataset} --minutes 9", load_encoder),
        ("train-agent {reach} --encoder {run.encoder} --minutes 9", load_agent),
    ],
)
def test_ctrl_c_keeps_the_work_and_leaves_no_worker(tmp_path, reach_run, reach, line, opens):
    words = [word.format(reach=reach, run=reach_run) for word in line.split()]
    hurried = "import latentpilot.data.system.progress as p, latentpilot.cli as c; p._LINE_SECONDS = 1; c.main()"
    command = [sys.executable, "-c", hurried, *words, "--out", tmp_path / "out", *workers(line, 2)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        assert any("left" in progress for progress in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Stopped early" in out and "Traceback" not in err
    opens(tmp_path / "out")
    time.sleep(0.5)
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
