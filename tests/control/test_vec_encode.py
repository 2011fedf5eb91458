import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan, VecNormalize, VecTransposeImage

from latentpilot.ae import load_encoder
from latentpilot.ae.outside.onnx_graph import OnnxGraph
from latentpilot.control import VecEncode
from latentpilot.data import LatentpilotError
from latentpilot.data.envs.examples import Reach


@pytest.fixture(scope="module")
def encoder(reach_run):
    return load_encoder(reach_run.encoder)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 3), st.booleans(), st.booleans())
def test_it_agrees_with_encoding_each_frame_alone(encoder, limits, history, discrete, channels_first):
    makers = [lambda limit=limit: gym.wrappers.TimeLimit(Reach(discrete=discrete), limit) for limit in limits]
    plain, inner = DummyVecEnv(makers), DummyVecEnv(makers)
    venv = VecEncode(VecTransposeImage(inner) if channels_first else inner, encoder, history)

    def expected(frames, action):
        latents = [encoder.encode(frame[None])[0] for frame in frames[::-1]]
        latents += latents[-1:] * history
        changes = [
            np.arcsinh((latents[i] - latents[i + 1]) / encoder.info.statistics.motion) for i in range(history - 1)
        ]
        action = (np.eye(5)[action] if discrete else action) * (len(frames) > 1)
        return np.concatenate([latents[0], *changes, action if history > 1 else []])

    for env in (plain, venv):
        env.seed(0)
    plain.action_space.seed(0)
    episodes, previous = [[frame] for frame in plain.reset()], venv.reset()
    for _ in range(7):
        actions, held = np.array([plain.action_space.sample() for _ in limits]), previous.copy()
        (frames, _, dones, raw_infos), (vectors, _, _, infos) = plain.step(actions), venv.step(actions)
        assert np.array_equal(previous, held)
        for index, action in enumerate(actions):
            if dones[index]:
                last = expected([*episodes[index], raw_infos[index]["terminal_observation"]], action)
                np.testing.assert_allclose(infos[index]["terminal_observation"], last, atol=1e-3)
                episodes[index] = []
            episodes[index].append(frames[index])
            np.testing.assert_allclose(vectors[index], expected(episodes[index], action), atol=1e-3)
        previous = vectors


def test_terminal_frames_share_the_steps_one_batch(encoder, monkeypatch):
    venv, batches = VecEncode(make_vec_env(lambda: gym.wrappers.TimeLimit(Reach(), 1), 3), encoder), []
    venv.reset()
    forward = OnnxGraph.forward
    monkeypatch.setattr(OnnxGraph, "forward", lambda graph, rows: batches.append(len(rows)) or forward(graph, rows))
    venv.step(np.zeros((3, 2)))
    assert batches == [6]


def test_stock_ppo_learns_with_a_callback_and_wrappers(tmp_path, reach_run):
    def wrapped(count):
        return VecNormalize(
            VecCheckNan(VecEncode(make_vec_env(Reach, count, seed=0), reach_run.encoder)), norm_obs=False
        )

    callback = EvalCallback(wrapped(1), eval_freq=500, best_model_save_path=str(tmp_path), verbose=0)
    model = PPO(
        "MlpPolicy", wrapped(16), n_steps=64, batch_size=256, gamma=0.9, learning_rate=2e-3, seed=0, device="cpu"
    )
    model.learn(16_000, callback)
    assert (tmp_path / "best_model.zip").exists()
    # Random play scores about -22.
    assert evaluate_policy(model, wrapped(8), 40)[0] > -11


@pytest.mark.parametrize(("algorithm", "vectoriser"), [(SAC, SubprocVecEnv), (DQN, DummyVecEnv)])
def test_stock_replay_holds_latents(encoder, algorithm, vectoriser):
    inner = make_vec_env(Reach, 1, env_kwargs={"discrete": algorithm is DQN}, vec_env_cls=vectoriser)
    venv = VecEncode(inner, {"image": encoder}, history=1)
    replay = algorithm("MlpPolicy", venv, buffer_size=100, learning_starts=50).learn(60).replay_buffer
    venv.close()
    assert replay.observations.shape == (100, 1, 12)
    assert np.array_equal(replay.next_observations[:19], replay.observations[1:20])
    assert not np.array_equal(replay.next_observations[19], replay.observations[20])


def test_other_frames_or_none_are_refused(encoder):
    with pytest.raises(LatentpilotError, match=r"trained on 32x32 RGB.*24x24 RGB"):
        VecEncode(DummyVecEnv([lambda: Reach(24)]), encoder)
    with pytest.raises(LatentpilotError, match="AddRenderObservation"):
        VecEncode(make_vec_env("Pendulum-v1"), encoder)
