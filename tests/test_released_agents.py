"""Agents of each kind that a released version wrote play the same, resume and export."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from replays import assert_rows_match_frames, saved_replay

from latentpilot import control
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.control.training import refresh

pytestmark = pytest.mark.usefixtures("one_thread")
KINDS = "demos", "wrapped", "goals", "dqn", "recurrent"


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("samples") / "agents1.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("kind", [*KINDS, "imitator"])
def test_it_plays_the_same_and_exports(released, kind):
    returns = control.evaluate(released / kind, episodes=2, settings={"workers": 1}).returns
    np.testing.assert_allclose(returns, np.load(released / "returns.npz")[kind], atol=1e-3)
    if kind in ("wrapped", "goals", "recurrent"):
        assert control.export(released / kind, released / "agent.onnx").max_action_error < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_with_its_whole_replay(released, kind):
    folder, env = released / kind, control.info(released / kind)["agent"]["env"]
    before = load_snapshot(folder / "agent" / "checkpoint.safetensors")["model"]
    assert 250 < control.run(env, folder, steps=260, resume=True).env_steps <= 260
    after = load_snapshot(folder / "agent" / "checkpoint.safetensors")["learner"]
    assert after["counters"]["num_timesteps"] > before["counters"]["num_timesteps"] > 0
    if not before["replay"]:
        return
    inputs, outcomes, links = (table.numpy() for table in before["replay"]["tables"])
    replay = saved_replay(folder / "agent")
    rows = replay.reached(np.arange(replay.oldest, 2 * len(before["replay"]["first_rows"])))
    old = {(*inputs[a], *inputs[b], *outcome) for (a, b, _), outcome in zip(links, outcomes, strict=True)}
    parts = replay.inputs[replay.previous[rows]], replay.inputs[rows], replay.actions[rows]
    assert {*map(tuple, np.column_stack([*parts, replay.rewards[rows], ~replay.terminal[rows]]))} <= old
    assert len(rows) > 50 if kind == "wrapped" else len(rows) == len(links)
    assert (replay.demos > 0) == (kind == "demos")


def test_rows_that_have_no_frames_go_at_the_next_refresh(released, monkeypatch):
    real = refresh.refresh
    monkeypatch.setattr(refresh, "refresh", lambda *arguments: (real(*arguments)[0], 1.0))
    assert control.run("latentpilot/Reach-v0", released / "demos", steps=700, resume=True).rounds == 3
    assert assert_rows_match_frames(released / "demos" / "agent").oldest > 200
