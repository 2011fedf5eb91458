import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import at_call, crash, same_weights
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from replays import assert_rows_match_frames, saved_replay

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.ae.training.trainer import Trainer
from latentpilot.control.learners.sb3_learner import Sb3Learner
from latentpilot.control.replay.replay import Replay, Source
from latentpilot.control.training import loop, refresh
from latentpilot.control.training.agent_trainer import AgentTrainer
from latentpilot.control.training.collector import PoolCollector
from latentpilot.data import Dataset

pytestmark = pytest.mark.usefixtures("one_thread")
ENV = "latentpilot/Reach-v0"
QUICK = {"workers": 1, "agent.eval_episodes": 1, "ae.latent_dim": 8, "run.drift_db": "always", "checks": False}
SAC = {"sac.hidden": [16], "sac.batch_size": 16}


@pytest.fixture
def adopted(monkeypatch):
    """A few steps may not make an encoder better, and these tests are about what follows when they do."""
    real = refresh.refresh
    monkeypatch.setattr(refresh, "refresh", lambda *arguments: (real(*arguments)[0], 1.0))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for name in ("Reach", "ImageGoal"):
        control.collect(f"latentpilot/{name}-v0", folder / name, frames=70, seed=9, settings={"workers": 1})
    return folder


# Where a crash may come: at a step, in a refresh's training, after it is encoded again, and at a checkpoint.
PLACES = {
    "step": (PoolCollector, "receive", 70),
    "training": (Trainer, "finish", 2),
    "distilling": (Sb3Learner, "distil", 1),
    "checkpoint": (AgentTrainer, "checkpoint", 2),
}


@settings(max_examples=2, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@example(["training", "distilling"], "ImageGoal", True, 3, 2, 10**6, 8000)
@example(["checkpoint", "step"], "Reach", True, 3, 1, 170, 8000)
@example(["step"], "Noisy", False, 2, 2, 10**6, 1)
@given(
    st.lists(st.sampled_from(list(PLACES)), min_size=1, max_size=3),
    st.sampled_from(["Reach", "ArmGoal", "ImageGoal"]),
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from([10**6, 170]),
    st.just(8000),
)
def test_every_row_is_the_current_encoders_after_refreshes_crashes_and_resumes(
    adopted, recordings, monkeypatch, crashes, name, demos, history, workers, capacity, room
):
    chosen = QUICK | SAC | {"run.ae_steps": 2, "run.rounds": 9, "agent.history": history, "workers": workers}
    chosen |= {"sac.buffer_size": capacity, "run.frames_mb": room, "sac.updates_per_step": 0.05, "ae.width": 4}
    chosen |= {"agent.checkpoint_seconds": 1e-3}
    env = f"{Path(__file__).parents[1] / 'grainy_env.py'}:grainy" if name == "Noisy" else f"latentpilot/{name}-v0"
    # That one's reward reads an info, which no recording has.
    demos = demos and name != "ArmGoal"
    options = {"her": "Goal" in name, "demos": recordings / name if demos else None, "settings": chosen}
    with tempfile.TemporaryDirectory() as folder:
        for place in crashes:
            with monkeypatch.context() as patch, suppress(MemoryError):
                at_call(patch, *PLACES[place], crash)
                control.run(env, folder, steps=560, resume=True, **options)
            if (Path(folder) / "agent" / "checkpoint.safetensors").exists():
                assert_rows_match_frames(Path(folder) / "agent")
        assert control.run(env, folder, steps=560, resume=True, **options).rounds >= 3
        replay = assert_rows_match_frames(Path(folder) / "agent")
    assert len(replay) > 100 and (replay.oldest > 0) == (capacity == 170 or room == 1)
    if demos and capacity > 170:
        assert (replay.source[replay.reached()][: replay.demos] == Source.DEMONSTRATION).sum() > 60


def test_an_agent_learns_a_room_that_random_play_never_reaches(tmp_path):
    chosen = {"ae.latent_dim": 12, "run.ae_steps": 400, "sac.hidden": [64, 64], "sac.gamma": 0.8, "workers": 2}
    run = control.run("latentpilot/Rooms-v0", tmp_path, steps=11_000, settings=chosen | {"collect.frames": 1000})
    # Only the first room's floor is grey.
    assert (np.ptp(np.median(Dataset(run.dataset).frames(slice(None)), (1, 2)), axis=1) < 5).all()
    # That room pays about 9 in all.
    assert run.rounds > 1 and run.mean_return > 15


def test_a_refresh_that_is_worse_on_held_out_frames_is_not_adopted(tmp_path, monkeypatch, capsys):
    # The first call ends the first encoder's training.
    at_call(monkeypatch, Trainer, "finish", 2, lambda trainer: trainer._model.paint[-1].bias.data.add_(3))
    run = control.run(ENV, tmp_path, steps=500, settings=QUICK | SAC | {"run.ae_steps": 8, "agent.evaluations": 2})
    assert run.rounds == 1 and "dB worse on held-out frames" in capsys.readouterr().err
    assert not list(run.agent.glob("encoder-2*"))
    assert_rows_match_frames(run.agent)


def test_a_policy_stays_with_its_own_encoder_through_a_crash(tmp_path, monkeypatch, adopted):
    chosen, folder = QUICK | SAC | {"run.ae_steps": 20}, tmp_path / "agent"
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_call(patch, PoolCollector, "receive", 400, crash)
        control.run(ENV, tmp_path, steps=1200, settings=chosen)
    frames = Dataset(tmp_path / "dataset").frames([0])

    def acts_on(path):
        own = control.load_agent(folder).policy_input.encoders["image"]
        return np.array_equal(own.encode(frames), load_encoder(path).encode(frames))

    # The second round has begun, but the kept policy is still the first's.
    assert load_snapshot(folder / "checkpoint.safetensors")["round"] == 2
    assert acts_on(folder / "encoder.safetensors") and not acts_on(folder / "encoder-2.safetensors")
    monkeypatch.setattr(loop, "pstdev", lambda _: np.inf)
    run = control.run(ENV, tmp_path, resume=True)
    assert run.rounds == 4 and acts_on(run.encoder)
    assert same_weights(folder / "encoder.safetensors", folder / "encoder-4.safetensors")
    # No refresh is left, so no frames are.
    assert not list(folder.glob("frames-*"))
    # As if it had been killed between writing the policy and that copy.
    (folder / "encoder.safetensors").write_bytes((folder / "encoder-3.safetensors").read_bytes())
    assert acts_on(folder / "encoder-4.safetensors")


def test_a_given_encoder_is_never_changed(tmp_path, recordings):
    encoder = control.train_ae(recordings / "Reach", tmp_path / "e", steps=2).encoder
    chosen = SAC | {"workers": 1, "agent.eval_episodes": 1}
    run = control.run(ENV, tmp_path / "run", encoder=encoder, steps=400, settings=chosen)
    assert run.rounds == 1 and not list(run.agent.glob("frames-*"))


def test_the_replay_starts_with_the_recording_and_knows_each_rows_source_and_unshaped_reward(tmp_path):
    chosen = QUICK | SAC | {"run.ae_steps": 2, "run.drift_db": 99, "sac.learning_starts": 150, "env.reward_cap": 0.5}
    run = control.run("latentpilot/ReachSparse-v0", tmp_path, steps=900, settings=chosen)
    replay, frames = saved_replay(run.agent), Dataset(run.dataset)
    rows, rewards = replay.reached(), frames.column("reward")[:-1]
    assert replay.recorded == np.isfinite(rewards).sum() > 150
    np.testing.assert_array_equal(replay.unshaped[rows[: replay.recorded]], rewards[np.isfinite(rewards)])
    assert replay.source[rows].tolist() == [Source.RANDOM] * replay.recorded + [Source.AGENT] * (
        len(rows) - replay.recorded
    )
    assert replay.unshaped.max() == 1 and np.array_equal(replay.rewards, replay.unshaped / 2)
    first = replay.frames.read(np.arange(21))["image"].permute(0, 2, 3, 1)
    assert np.array_equal(first, frames.frames(range(21))) and not replay.episode[:21].any() and replay.episode[21] == 1


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("ReachTwoCameras", "td3"),
        ("ReachDepth", "ppo"),
        ("ReachDiscrete", "dqn"),
        ("ImageGoal", "sac"),
        ("Reach", "recurrent-ppo"),
    ],
)
def test_each_kind_of_camera_and_learner_is_refreshed(tmp_path, env, algo, adopted, monkeypatch):
    changed, real = [], Replay.reencode
    monkeypatch.setattr(Replay, "reencode", lambda *arguments: changed.append(real(*arguments)) or changed[0])
    chosen = QUICK | {"run.ae_steps": 4, "agent.evaluations": 2} | ({"ppo.rollout": 128} if "ppo" in algo else {})
    run = control.run(f"latentpilot/{env}-v0", tmp_path, algo=algo, her=env == "ImageGoal", steps=500, settings=chosen)
    assert run.rounds == 2 and np.isfinite(run.mean_return)
    assert not torch.equal(*map(torch.from_numpy, changed[0]))
    assert_rows_match_frames(run.agent)


def test_a_crash_before_a_new_rounds_checkpoint_leaves_the_old_rounds_encoder(tmp_path, adopted, monkeypatch):
    # Nothing has chosen a policy, so each checkpoint keeps the latest.
    monkeypatch.setattr(loop.Best, "admits", lambda *_: False)
    at_call(monkeypatch, Replay, "state_dict", 2, crash)
    with pytest.raises(MemoryError):
        control.run(ENV, tmp_path, steps=500, settings=QUICK | SAC | {"run.ae_steps": 8, "agent.evaluations": 2})
    assert (tmp_path / "agent" / "encoder-2.safetensors").exists()
    assert_rows_match_frames(tmp_path / "agent")
