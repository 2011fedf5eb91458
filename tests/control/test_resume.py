import csv
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import at_call, crash

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.ae.training.trainer import Trainer
from latentpilot.control.training.agent_trainer import AgentTrainer
from latentpilot.control.training.collector import PoolCollector
from latentpilot.data import Dataset, LatentpilotError
from latentpilot.data.system.locks import locked

pytestmark = pytest.mark.usefixtures("one_thread")
ENV = "latentpilot/Reach-v0"
QUICK = {"workers": 1, "agent.evaluations": 2, "agent.eval_episodes": 1, "sac.hidden": [16], "sac.batch_size": 16}
SMALL_AE = {"ae.latent_dim": 8, "ae.checkpoint_seconds": 1e-6}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    control.collect(ENV, folder / "frames", frames=200, settings=QUICK)
    for seed, name in enumerate(("e", "other")):
        control.train_ae(folder / "frames", folder / name, steps=3, seed=seed, settings=SMALL_AE)
    return folder


def test_a_resumed_autoencoder_equals_an_unbroken_one(tmp_path, given, monkeypatch):
    whole = control.train_ae(given / "frames", tmp_path / "whole", steps=50, settings=SMALL_AE)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_call(patch, Trainer, "_batch", 30, crash)
        control.train_ae(given / "frames", tmp_path / "cut", steps=50, settings=SMALL_AE)
    with pytest.raises(LatentpilotError, match="--resume"):
        control.train_ae(given / "frames", tmp_path / "cut", steps=1)
    with pytest.raises(LatentpilotError, match=r"another ae\.width"):
        control.train_ae(given / "frames", tmp_path / "cut", resume=True, settings={"ae.width": 8})
    at_call(monkeypatch, Trainer, "_batch", 31, crash)
    resumed = control.train_ae(given / "frames", tmp_path / "cut", resume=True)
    assert resumed.encoder.read_bytes() == whole.encoder.read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))


def test_an_autoencoder_that_diverges_keeps_its_last_good_checkpoint(tmp_path, given, monkeypatch):
    at_call(monkeypatch, Trainer, "_batch", 25, lambda trainer: trainer._model.contrast.fill_(np.nan))
    with pytest.raises(LatentpilotError, match="no longer a number"):
        control.train_ae(given / "frames", tmp_path / "e", steps=10**6, settings=SMALL_AE)
    assert load_encoder(control.train_ae(given / "frames", tmp_path / "e", steps=30, resume=True).encoder)


def test_a_hang_up_is_resumed_with_its_settings_replay_and_logs(tmp_path, given, monkeypatch):
    with monkeypatch.context() as patch:
        at_call(patch, PoolCollector, "receive", 250, lambda _: signal.raise_signal(signal.SIGHUP))
        assert control.train_agent(ENV, given / "e", tmp_path, steps=400, settings=QUICK).interrupted
    for env, encoder, settings, named in (
        (ENV, "other", {}, "another encoder"),
        ("latentpilot/ReachSparse-v0", "e", {}, r"another env\.id"),
        (ENV, "e", {"sac.hidden": [8]}, r"another sac\.hidden"),
    ):
        with pytest.raises(LatentpilotError, match=named):
            control.train_agent(env, given / encoder, tmp_path, resume=True, settings=settings)
    at_call(monkeypatch, PoolCollector, "receive", 160, crash)
    assert 390 <= control.train_agent(ENV, given / "e", tmp_path, resume=True).env_steps <= 400
    assert len(load_snapshot(tmp_path / "checkpoint.safetensors")["replay"]["tables"]["inputs"]) > 405
    steps = [int(row["time/env_steps"]) for row in csv.DictReader((tmp_path / "progress.csv").open())]
    assert steps == sorted(steps) and steps[0] < 10 and max(np.diff(steps)) < 10
    assert len(list(tmp_path.glob("events.*"))) == 1


@pytest.mark.parametrize(
    ("how", "message"), [("raise", "ZeroDivisionError"), ("die", "died"), ("hang", "did not answer")]
)
def test_a_failing_env_ends_the_run_with_a_checkpoint(tmp_path, given, user_env, how, message):
    settings = QUICK | {"env.args": {"how": how, "after": 60}, "env.timeout": 3}
    with pytest.raises(LatentpilotError, match=f"(?s){message}.*--resume"):
        control.train_agent(user_env("Failing"), given / "e", tmp_path, steps=1000, settings=settings)
    assert load_snapshot(tmp_path / "checkpoint.safetensors")["env"]["env_steps"] > 50
    assert control.load_agent(tmp_path)


@pytest.mark.parametrize("algo", ["sac", "a2c"])
def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, given, monkeypatch, algo):
    at_call(
        monkeypatch, AgentTrainer, "_report", 250, lambda s: next(s.learner.network.parameters()).data.fill_(np.nan)
    )
    with pytest.raises(LatentpilotError, match=r"no longer a number.*last good checkpoint"):
        control.train_agent(ENV, given / "e", tmp_path, algo=algo, steps=400, settings=QUICK)
    weights = load_snapshot(tmp_path / "checkpoint.safetensors")["learner"]["parameters"]["policy"]
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert control.load_agent(tmp_path).policy.is_finite()


def test_a_full_disk_names_the_file_and_keeps_the_last_checkpoint(tmp_path, given, monkeypatch):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(_):
        size = (tmp_path / "checkpoint.safetensors").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))

    at_call(monkeypatch, AgentTrainer, "checkpoint", 2, fill)
    try:
        with pytest.raises(LatentpilotError, match=r"checkpoint\.safetensors cannot be written.*free space"):
            control.train_agent(ENV, given / "e", tmp_path, steps=400, settings=QUICK)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert load_snapshot(tmp_path / "checkpoint.safetensors")["env"]["env_steps"] > 150
    assert [path.name for path in tmp_path.glob(".*")] == [".latentpilot"]


def test_a_run_is_resumed_in_each_stage_and_keeps_its_budget(tmp_path, monkeypatch):
    settings = QUICK | SMALL_AE | {"run.ae_steps": 45}
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_call(patch, Trainer, "_batch", 30, crash)
        control.run(ENV, tmp_path, steps=500, settings=settings)
    with pytest.raises(LatentpilotError, match=r"another env\.repeat"):
        control.run(ENV, tmp_path, resume=True, settings={"env.repeat": 2})
    at_call(monkeypatch, Trainer, "_batch", 26, crash)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_call(patch, PoolCollector, "receive", 300, crash)
        control.run(ENV, tmp_path, resume=True)
    at_call(monkeypatch, PoolCollector, "receive", 220, crash)
    run = control.run(ENV, tmp_path, resume=True)
    assert 490 <= run.env_steps <= 500 and run.mean_return < 0
    assert len(Dataset(run.dataset)) == 100


def test_two_commands_cannot_write_one_agent(tmp_path, given):
    with locked(tmp_path), pytest.raises(LatentpilotError, match="Another command is writing"):
        control.train_agent(ENV, given / "e", tmp_path, steps=10, settings=QUICK)


def test_needs_beyond_memory_or_disk_are_refused_at_once(tmp_path, given, monkeypatch):
    monkeypatch.setattr("latentpilot.data.system.resources.free_memory", lambda: 10**8)
    with pytest.raises(LatentpilotError, match=r"of memory.*sac\.buffer_size"):
        control.train_agent(ENV, given / "e", tmp_path / "agent", steps=10**7, settings=QUICK)
    with pytest.raises(LatentpilotError, match=r"Recording .* frames needs .* GB"):
        control.collect(ENV, tmp_path / "frames", frames=10**13, settings=QUICK)
    assert not list(tmp_path.iterdir())


def test_a_runs_frames_and_demonstrations_are_checked_before_anything_is_written(tmp_path, given, monkeypatch):
    env, usage = f"{Path(__file__).parents[1] / 'grainy_env.py'}:grainy", shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * 10**9))
    # A million latents would fit, but not their frames.
    with pytest.raises(LatentpilotError, match=r"and its frames.* needs [45]\.\d GB.*run\.frames_mb"):
        control.run(env, tmp_path / "run", steps=10**6, settings=QUICK)
    with pytest.raises(LatentpilotError, match=r"is 32x32 RGB.*gives 16x16"):
        control.run(ENV, tmp_path / "run", demos=given / "frames", steps=99, settings=QUICK | {"env.args.size": 16})
    assert not list(tmp_path.iterdir())
