"""Quotas, a small /dev/shm and notebooks. Workers are spawned everywhere, as macOS and Windows require."""

import os
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from latentpilot.data import EnvPool, Recipe
from latentpilot.data.system.resources import usable_cores


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/slurm/job", {"slurm/cpu.max": "200000 100000", "slurm/job/cpu.max": "max 100000"}, 2),
        ("4:cpu,cpuacct:/docker/abc", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_quota_below_the_visible_cores_is_heeded(tmp_path, monkeypatch, group, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_frames_do_not_go_through_dev_shm():
    with EnvPool(Recipe("latentpilot/Reach-v0", {"size": 500}), 1), open("/proc/self/maps") as maps:
        shared = [line for line in maps if "latentpilot-" in line]
    assert shared and not any("/dev/shm" in line for line in shared)


def test_a_run_works_from_a_notebook_with_an_env_defined_there(tmp_path):
    cell = """
import gymnasium
from latentpilot import control
from latentpilot.data.envs.examples import Reach

class Paid(Reach):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest

gymnasium.register("Paid-v0", Paid)
settings = {"run.ae_steps": 2, "workers": 1, "agent.evaluations": 1}
control.run("Paid-v0", "run", steps=100, episodes=1, settings=settings).mean_return
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[0].outputs[-1].data["text/plain"] == "20.0"
