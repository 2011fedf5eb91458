"""SIGKILL at random moments. LATENTPILOT_KILLS=100 pytest -s tests/control/test_kills.py is the long version."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from doomed import COMMANDS, ENV, SHARED, work
from replays import assert_rows_match_frames

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.data import Dataset
from latentpilot.data.dataset.reader import is_dataset

KILLS = int(os.environ.get("LATENTPILOT_KILLS", 10)) // len(COMMANDS)
# Resumed in the same folder, before the next folder starts from nothing.
CHAIN = 5
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    control.collect(ENV, folder / "frames", frames=200, settings=SHARED)
    control.train_ae(folder / "frames", folder / "e.safetensors", steps=3, settings=SHARED)
    return folder


def committed(folder):
    """Open all that is there, whole, and say how much each holds."""
    found = {}
    if is_dataset(folder / "dataset"):
        dataset = Dataset(folder / "dataset")
        assert len(dataset.frames(slice(None))) == len(dataset.column("terminal"))
        found["frames"] = len(dataset)
    if (path := folder / "encoder.safetensors.checkpoint").exists():
        found["ae steps"] = load_snapshot(path)["trainers"][0]["steps"]
    if (path := folder / "encoder.safetensors").exists():
        assert np.isfinite(load_encoder(path).encode(np.zeros((1, 32, 32, 3), np.uint8))).all()
        found["ae steps"] = np.inf
    if (path := folder / "agent" / "checkpoint.safetensors").exists():
        found["env steps"] = load_snapshot(path)["env"]["env_steps"]
        if any(path.parent.glob("frames-*")):
            assert_rows_match_frames(path.parent)
    if "env steps" in found or (folder / "agent" / "policy.safetensors").exists():
        assert np.isfinite(control.load_agent(folder / "agent").act(np.zeros((32, 32, 3), np.uint8))).all()
    return found


def commit_times(folder):
    patterns = "dataset/shard-*", "encoder.safetensors*", "agent/checkpoint.safetensors"
    return {stamp for pattern in patterns for path in folder.glob(pattern) if (stamp := changed(path))}


def changed(path):
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return None


@pytest.mark.parametrize("command", COMMANDS)
def test_kills_leave_everything_readable_and_resumable(tmp_path, given, command):
    context, rng = multiprocessing.get_context("forkserver"), np.random.default_rng(COMMANDS.index(command))
    context.set_forkserver_preload(["latentpilot.control.workflows.run", "torch.utils.tensorboard", "torch._dynamo"])
    before, lost, in_refresh = {}, [], 0
    for kill in range(KILLS):
        folder = tmp_path / str(kill // CHAIN)
        before, earlier = before if kill % CHAIN else {}, commit_times(folder)
        (refreshing := folder.with_suffix(".refreshing")).unlink(missing_ok=True)
        process = context.Process(target=work, args=(command, folder, given))
        process.start()
        # Every other kill waits for a commit, so that however slow the machine is, some come in mid-work.
        while kill % 2 and process.is_alive() and commit_times(folder) <= earlier:
            time.sleep(0.02)
        while command == "refresh" and process.is_alive() and not refreshing.exists():
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.5 * kill / KILLS) if command == "refresh" else rng.uniform(0.05, 1.5))
        assert process.is_alive(), "it failed, or ended too soon"
        os.kill(process.pid, signal.SIGKILL)
        killed = time.time()
        process.join()
        after = committed(folder)
        assert all(after[name] >= amount for name, amount in before.items())
        assert after != before or not kill % 2 or command in ("run", "refresh")
        before = after
        lost += [killed - max(fresh)] if (fresh := commit_times(folder) - earlier) else []
        in_refresh += refreshing.exists()
        if kill % CHAIN == CHAIN - 1 or kill == KILLS - 1:
            # The other kills were resumed by the next process. This one ends by itself, with a smaller budget.
            process = context.Process(target=work, args=(command, folder, given, 40))
            process.start()
            process.join()
            assert process.exitcode == 0
    assert before and (in_refresh >= KILLS / 2 or command != "refresh")
    print(
        f"\n{command}: {KILLS} kills; {len(lost)} after a commit, "
        f"which was at most {max(lost, default=0):.2f} s old; {in_refresh} in a refresh"
    )
