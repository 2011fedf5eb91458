"""Ray runs only inside a network namespace whose one interface is loopback: `ray start` always calls out."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from latentpilot.data import Dataset

BIN = Path(sys.executable).parent
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# A token of the tests' own, so that they neither need nor leave one in the home folder.
SWITCHES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": "a" * 64}
ADDRESS = "127.0.0.1:6379"
QUICK = """
workers = 2
collect.frames = 200
run.ae_steps = 10
ae.latent_dim = 8
agent.eval_episodes = 2
sac = { hidden = [32, 32], batch_size = 32, learning_starts = 100 }
"""
OWN_ENV = """
from latentpilot.data.envs.examples import Reach
class Mine(Reach):
    pass
"""
LOCAL_SWEEP = """
import logging, os, optuna, ray
from latentpilot.control import sweep
def state():
    return dict(os.environ), optuna.logging.get_verbosity(), logging.getLogger("ray").level
before = state()
result = sweep("latentpilot/Reach-v0", "out", seeds=1, steps=9, episodes=1, compare=["random"], settings={"workers": 1})
assert result.best and state() == before, set(os.environ.items()) ^ set(before[0].items())
print("unchanged")
"""


class Island:
    """A network and a process namespace. All that runs in it ends with it."""

    def __init__(self, folder):
        # Ray notes its cluster in /tmp/ray, where that of a real one must stay.
        script = "mkdir -p /tmp/ray && mount -t tmpfs none /tmp/ray && "
        script += "ip link set lo up && ip -brief link && echo ready && exec sleep infinity"
        self.folder = folder
        self._holder = subprocess.Popen([*ISOLATE, "sh", "-c", script], stdout=subprocess.PIPE, text=True)
        assert [self._holder.stdout.readline().split()[0] for _ in range(2)] == ["lo", "ready"]
        self._inside = psutil.Process(self._holder.pid).children()[0].pid

    def start(self, program, *words, cwd=None, variables=None, **options):
        enter = ["nsenter", f"--target={self._inside}", "--user", "--net", "--pid", "--mount", "--preserve-credentials"]
        command = [*enter, "env", f"--chdir={cwd or self.folder}", BIN / program, *map(str, words)]
        return subprocess.Popen(command, env=os.environ | SWITCHES | (variables or {}), text=True, **options)

    def traced(self, code):
        """Run Python. Gives its output, and each address that it or any child tried to reach."""
        calls = "--trace=connect,sendto,sendmsg,sendmmsg"
        words = "-f", "--seccomp-bpf", calls, "-s0", "-o", "calls.txt", sys.executable, "-c", code
        output = self.start(shutil.which("strace"), *words, stdout=subprocess.PIPE).communicate(timeout=300)[0]
        return output, set(
            re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?(.*?)"', (self.folder / "calls.txt").read_text())
        )

    def latentpilot(self, *words, **variables):
        return self.start("latentpilot", *words, "--json", variables=variables, stdout=subprocess.PIPE)

    def node(self, *words):
        fixed = "--block", "--num-cpus=1", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"
        node = self.start("ray", "start", *fixed, *words, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for line in node.stdout:
            print(line, end="")
            if "Ray runtime started" in line:
                return node
        pytest.fail("The node did not start.")

    def head(self):
        return self.node("--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats")

    def worker(self):
        return self.node(f"--address={ADDRESS}")

    def close(self):
        self._holder.kill()
        self._holder.wait()


@pytest.fixture
def island(tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*ISOLATE, "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make namespaces")
    (tmp_path / "quick.toml").write_text(QUICK)
    (tmp_path / "mine.py").write_text(OWN_ENV)
    island = Island(tmp_path)
    yield island
    island.close()


def result_of(process):
    result = json.loads(process.communicate(timeout=400)[0])
    assert process.returncode == 0, result
    return result


def kill(process):
    for each in [(top := psutil.Process(process.pid)), *top.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def holds(node, pattern):
    """Whether a process of this node has such a file open."""
    with suppress(psutil.Error):
        children = psutil.Process(node.pid).children(recursive=True)
        return any(Path(file.path).match(pattern) for child in children for file in child.open_files())


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_cluster_survives_the_loss_of_a_node(island, tmp_path):
    island.head()
    worker, env = island.worker(), ("mine.py:Mine", "--max-episode-steps", 20)
    words = "--trials", 4, "--seeds", 1, "--steps", 1200, "--episodes", 4, "--config", "quick.toml"
    tune = "--tune", "sac.gamma=0.8..0.99", "--tune", "sac.hidden=[[16],[32,32]]"
    sweep = island.latentpilot("sweep", *env, "--out", "sweep", "--address", ADDRESS, *words, *tune)
    wait_for(lambda: holds(worker, "agent/progress.csv"), sweep)
    kill(worker)
    result = result_of(sweep)

    trials = rows(tmp_path / result["trials"])
    assert len(trials) == 4 and {trial["status"] for trial in trials} <= {"finished", "stopped early"}
    # One for the trials' seed, and one for the table's.
    assert len(list(tmp_path.glob("sweep/runs/shared/encoder-*"))) == 2
    assert result["best"]["mean_return"] == max(row["mean_return"] for row in result["rows"])
    assert all(1190 <= int(run["env_steps"]) <= 1200 for run in rows(tmp_path / result["runs"]))

    again = result_of(island.latentpilot("run", env[0], "--config", result["config"], "--out", "again"))
    settings = json.loads((tmp_path / again["agent"] / "agent.json").read_text())["settings"]
    assert settings["env"]["max_episode_steps"] == 20 and 1190 <= again["env_steps"] <= 1200
    for name, value in (result["best"]["changes"] or {"sac.hidden": [32, 32]}).items():
        assert settings["sac"][name.removeprefix("sac.")] == value


def test_collectors_lose_and_double_nothing(island, tmp_path):
    island.head()
    worker = island.worker()
    words = "collect", "mine.py:Mine", "--max-episode-steps", 20, "--out", "frames", "--address", ADDRESS
    assert result_of(island.latentpilot(*words, "--frames", 1001, "--workers", 2))["frames"] == 1001
    assert len({shard.name.rpartition("-")[0] for shard in tmp_path.glob("frames/shard-*")}) == 2

    more = island.latentpilot(*words, "--frames", 12_000, "--workers", 2, "--append")
    wait_for(lambda: holds(worker, ".shard-*"), more)
    kill(worker)
    assert result_of(more)["frames"] == 12_000
    dataset = Dataset(tmp_path / "frames")
    assert len(dataset) == 13_001
    openings = dataset.frames(np.flatnonzero(np.diff(dataset.episode, prepend=-1)))
    assert len(np.unique(openings.reshape(len(openings), -1), axis=0)) == dataset.episodes


def test_a_comparison_resumes_after_ctrl_c_and_a_kill(island, tmp_path):
    words = "sweep", "Pendulum-v1", "--out", "table", "--compare", "random,state,latent,pixels", "--seeds", 2
    words += "--steps", 600, "--max-episode-steps", 20, "--episodes", 3, "--config", "quick.toml"
    words += "--set", "sac.updates_per_step=0.1"

    def scored():
        return {
            path: text
            for path in tmp_path.glob("table/runs/*/outcome.json")
            if '"mean_return": -' in (text := path.read_text())
        }

    sweep = island.latentpilot(*words)
    wait_for(scored, sweep)
    psutil.Process(sweep.pid).children()[0].send_signal(signal.SIGINT)
    assert json.loads(sweep.communicate()[0])["interrupted"] and sweep.returncode == 130
    sweep = island.latentpilot(*words, "--resume")
    wait_for(lambda: len(scored()) >= 5, sweep)
    kill(sweep)
    before = scored()
    result = result_of(island.latentpilot(*words, "--resume"))
    assert len(before) < 8 and before.items() <= scored().items()
    assert [(row["name"], row["seeds"]) for row in result["rows"]] == [(arm, 2) for arm in words[5].split(",")]
    runs = rows(tmp_path / result["runs"])
    assert all(590 <= int(run["env_steps"]) <= 600 for run in runs if run["name"] != "random")
    assert len({run["return"] for run in runs}) == 8
    assert len(list(tmp_path.glob("table/runs/shared/encoder-*"))) == 2
    assert all((tmp_path / result[name]).stat().st_size for name in ("table", "latex", "curves", "config"))

    refused = island.latentpilot(*words, "--resume", "--set", "sac.gamma=0.5")
    assert "another sac.gamma" in json.loads(refused.communicate()[0])["error"]


def test_an_address_where_nobody_answers_is_refused(island):
    refused = island.latentpilot("collect", "latentpilot/Reach-v0", "--out", "frames", "--address", ADDRESS)
    assert "No Ray cluster answers" in json.loads(refused.communicate(timeout=30)[0])["error"]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_sweep_on_one_machine_stays_on_loopback_and_leaves_its_caller_as_it_was(island):
    output, addresses = island.traced(LOCAL_SWEEP)
    assert output.split()[-1] == "unchanged"
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_auto_is_refused_at_once_when_the_last_cluster_has_died(island):
    # Its address is still noted, and another program has taken the port.
    stale = f"open('/tmp/ray/ray_current_cluster', 'w').write('{ADDRESS}'); import socket, time; "
    stale += "taken = socket.create_server(('127.0.0.1', 6379)); print(flush=True); time.sleep(99)"
    island.start("python", "-c", stale, stdout=subprocess.PIPE).stdout.readline()
    refused = island.latentpilot("collect", "latentpilot/Reach-v0", "--out", "frames", "--address", "auto")
    assert "No Ray cluster answers" in json.loads(refused.communicate(timeout=15)[0])["error"]


def test_a_wrong_or_missing_token_is_named(island, tmp_path):
    island.head()
    words = "collect", "latentpilot/Reach-v0", "--out", "frames", "--address", ADDRESS
    for token in ("b" * 64, ""):
        refused = island.latentpilot(*words, RAY_AUTH_TOKEN=token, HOME=str(tmp_path))
        error = json.loads(refused.communicate(timeout=60)[0])["error"]
        assert ADDRESS in error and "~/.ray/auth_token" in error and refused.returncode == 1


def test_two_torchrun_processes_train_as_well_as_one(island, tmp_path, reach_run):
    words = "train-ae", reach_run.dataset, "--steps", 200, "--latent-dim", 12, "--json", "--out"
    one = result_of(island.start("latentpilot", *words, "one.safetensors", stdout=subprocess.PIPE))
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "latentpilot.cli"
    two = result_of(island.start("torchrun", *launch, *words, "two.safetensors", stdout=subprocess.PIPE))
    assert two["steps"] == 200 and two["val_psnr"] > two["mean_image_psnr"] + 3
    assert two["val_psnr"] == pytest.approx(one["val_psnr"], abs=1)
