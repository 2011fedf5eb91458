import shutil

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from helpers import at_call, crash, same_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.control.config.resolve import resolve
from latentpilot.control.learners.build import build_model, greedy_policy
from latentpilot.control.learners.off_policy import OffPolicy
from latentpilot.control.learning.transplant import transplant
from latentpilot.control.replay.recordings import watch
from latentpilot.control.tape import Tape
from latentpilot.control.training import agent_trainer as session
from latentpilot.control.training.refresh import Rounds
from latentpilot.data import Dataset, Recipe
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.examples import Reach

pytestmark = pytest.mark.usefixtures("one_thread")
ENV = "latentpilot/Reach-v0"
QUICK = {"workers": 1, "agent.eval_episodes": 1, "sac.hidden": [16], "sac.batch_size": 16, "ae.latent_dim": 8}
QUICK |= {"run.drift_db": -100}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    control.collect(ENV, folder / "frames", frames=200, settings=QUICK)
    paths = [control.train_ae(folder / "frames", folder / str(s), steps=20, seed=s, settings=QUICK) for s in (0, 1)]
    return [load_encoder(trained.encoder) for trained in paths]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 120))
def test_a_tape_gives_what_the_other_encoder_would_have_given(encoders, history, limits, steps):
    seen, venvs = [], []
    for encoder in encoders:
        envs = DummyVecEnv([lambda limit=limit: TimeLimit(Reach(), limit) for limit in limits])
        venvs.append(venv := control.VecEncode(envs, encoder, history))
        venv.tape = Tape(128, 1 << 30)
        venv.seed(0)
        rows = [*venv.reset()]
        for actions in np.random.default_rng(0).uniform(-1, 1, (steps, len(limits), 2)):
            vectors, _, dones, infos = venv.step(actions)
            rows += [*vectors, *(infos[index]["terminal_observation"] for index in np.flatnonzero(dones))]
        seen.append(np.array(rows))
    old, new = venvs[0].tape.redo(venvs[1].policy_input)
    assert np.array_equal(old, seen[0][-128:])
    # The oldest moments of a full tape have lost their past.
    skipped = 2 * len(limits) * history if len(seen[0]) > 128 else 0
    np.testing.assert_allclose(new[skipped:], seen[1][-128:][skipped:], atol=2e-3)


@pytest.mark.parametrize("algo", ["sac", "td3", "tqc", "dqn", "ppo", "a2c"])
def test_a_transplanted_policy_acts_as_before_and_goes_on_learning(encoders, algo):
    venv = control.VecEncode(DummyVecEnv([lambda: Reach(discrete=algo == "dqn")]), encoders[0])
    small = {f"{name}.hidden": [32] for name in ("sac", "td3", "dqn", "ppo", "a2c")} | {"ppo.rollout": 128}
    model = build_model(venv, resolve(ENV, overrides=small), algo, 0, torch.device("cpu")).learn(600)
    rng = np.random.default_rng(0)
    old = rng.normal(size=(2400, *venv.observation_space.shape)).astype(np.float32)
    if isinstance(model, OffPolicy):
        old[:300] = (stored := model.replay.inputs_held().numpy().copy())[:300]
    new = old + 0.5 * np.roll(old, 1, 1)

    def answers(inputs):
        layers = greedy_policy(model, map_actions(venv.action_space, Recipe(ENV))).layers
        hidden = torch.from_numpy(inputs) @ layers[0][0].T + layers[0][1]
        return model.policy.activation_fn()(hidden) @ layers[1][0].T + layers[1][1]

    before, unprepared = answers(old), answers(new)
    transplant(model, old, new)
    assert (answers(new) - before).square().mean() < 0.1 * (unprepared - before).square().mean()
    if isinstance(model, OffPolicy):
        assert np.array_equal(model.replay.inputs_held(), np.concatenate([new[:300], stored[300:]]))
    after = answers(new)
    model.learn(128, reset_num_timesteps=False)
    assert not torch.equal(answers(new), after)


def test_an_agent_learns_a_room_that_random_play_never_reaches(tmp_path):
    chosen = {"ae.latent_dim": 12, "run.ae_steps": 400, "sac.hidden": [64, 64], "sac.gamma": 0.8, "workers": 2}
    run = control.run("latentpilot/Rooms-v0", tmp_path, steps=11_000, settings=chosen | {"collect.frames": 1000})
    # Only the first room's floor is grey.
    assert (np.ptp(np.median(Dataset(run.dataset).frames(slice(None)), (1, 2)), axis=1) < 5).all()
    # That room pays about 9 in all.
    assert run.rounds > 1 and run.mean_return > 15


def test_the_whole_replay_is_encoded_again(tmp_path, monkeypatch):
    held, adopt = [], Rounds._adopt

    def noting(self, *arguments):
        before = self._model.replay.inputs_held().clone()
        adopt(self, *arguments)
        held.append((before, self._model.replay.inputs_held().clone()))

    monkeypatch.setattr(Rounds, "_adopt", noting)
    run = control.run(ENV, tmp_path, steps=1200, settings=QUICK | {"run.ae_steps": 20, "run.rounds": 3})
    assert run.rounds == 3 and len(held) == 2
    for before, after in held:
        assert (before[:, :8] != after[:, :8]).any(1).all() and torch.equal(before[:, 16:], after[:, 16:])


def test_a_policy_stays_with_its_own_encoder_through_a_crash(tmp_path, monkeypatch):
    chosen, folder = QUICK | {"run.ae_steps": 20}, tmp_path / "agent"
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_call(patch, session.Session, "_on_step", 400, crash)
        control.run(ENV, tmp_path, steps=1200, settings=chosen)
    # The second round has begun, but the kept policy is still the first's.
    assert load_snapshot(folder / "checkpoint.safetensors")["round"] == 2
    assert same_weights(folder / "encoder.safetensors", tmp_path / "encoder.safetensors")
    monkeypatch.setattr(session, "pstdev", lambda _: np.inf)
    assert control.run(ENV, tmp_path, resume=True).rounds == 4
    assert same_weights(folder / "encoder.safetensors", folder / "encoder-4.safetensors")
    # As if it had been killed between writing the policy and that copy.
    shutil.copy(tmp_path / "encoder.safetensors", folder)
    frames = Dataset(tmp_path / "dataset").frames([0])
    own = control.load_agent(folder).policy_input.encoders["image"].encode(frames)
    assert np.array_equal(own, load_encoder(folder / "encoder-4.safetensors").encode(frames))


def test_a_given_encoder_is_never_changed(tmp_path, encoders):
    assert control.run(ENV, tmp_path, encoder=encoders[0], steps=400, settings=QUICK).rounds == 1


def test_the_replay_starts_with_the_recording_and_large_rewards_are_scaled(tmp_path):
    chosen = QUICK | {"run.ae_steps": 2, "run.rounds": 1, "preset": False}
    run = control.run("Pendulum-v1", tmp_path, steps=600, settings=chosen | {"sac.learning_starts": 50})
    model = load_snapshot(run.agent / "checkpoint.safetensors")["model"]
    frames, agent = Dataset(run.dataset), control.load_agent(run.agent)
    recorded, (inputs, outcomes, _) = watch(frames, agent.policy_input, frames.actions, 1), model["replay"]["tables"]
    np.testing.assert_allclose(inputs[:100], recorded.inputs[:100], atol=1e-4)
    rewards = frames.column("reward")[:-1]
    np.testing.assert_allclose(outcomes[: len(rewards), -2], rewards, rtol=1e-6)
    assert model["counters"]["reward_scale"] == pytest.approx(1 / np.sqrt(np.mean(rewards**2)), rel=1e-3)


@pytest.mark.parametrize(("env", "algo"), [("ReachTwoCameras", "td3"), ("ReachDepth", "ppo"), ("ReachDiscrete", "dqn")])
def test_each_kind_of_camera_is_refreshed(tmp_path, env, algo):
    chosen = QUICK | {"run.ae_steps": 4, "agent.evaluations": 2, "ppo.rollout": 128}
    run = control.run(f"latentpilot/{env}-v0", tmp_path, algo=algo, steps=500, settings=chosen)
    assert run.rounds == 2 and np.isfinite(run.mean_return)
    assert not same_weights(run.agent / "encoder-2.safetensors", run.encoder)
