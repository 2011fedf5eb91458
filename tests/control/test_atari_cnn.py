"""A Pong CnnPolicy as the encoder, from train-agent and from rl-zoo3."""

import re
import subprocess
import sys
from pathlib import Path

import ale_py  # noqa: F401
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.control.config.resolve import resolve
from latentpilot.data import make_env

PONG = "PongNoFrameskip-v4"
PAGE = Path(__file__).parents[2] / "docs" / "outside-encoders.md"


@pytest.fixture(scope="module")
def pong(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pong")
    model = PPO("CnnPolicy", VecFrameStack(make_atari_env(PONG), 4), n_steps=32, batch_size=32, n_epochs=1, seed=0)
    model.learn(32).save(folder / "ppo.zip")
    return folder, model


def own_features(model, stacks):
    with torch.no_grad():
        return model.policy.extract_features(model.policy.obs_to_tensor(stacks)[0]).cpu().numpy()


def test_the_agent_sees_what_the_cnn_saw(pong, tmp_path):
    folder, model = pong
    settings = {"workers": 2, "env.max_episode_steps": 300, "ppo.rollout": 128, "agent.eval_episodes": 1}
    settings["agent.evaluations"] = 1
    trained = control.train_agent(PONG, folder / "ppo.zip", tmp_path / "agent", steps=600, settings=settings)
    assert 590 <= trained.env_steps <= 600
    agent = control.load_agent(trained.agent)
    ours, theirs = make_env(agent.interface.recipe), VecFrameStack(make_atari_env(PONG), 4)
    theirs.seed(7)
    observation, stacks = ours.reset(seed=7)[0], theirs.reset()
    total, length, over = 0.0, 0, False
    while not over:
        action = agent.act(observation)
        if length % 4 == 0:
            for encoder in agent.policy_input.encoders.values():
                np.testing.assert_allclose(encoder.encode(observation[None]), own_features(model, stacks), atol=1e-4)
            stacks = theirs.step([action])[0]
        observation, reward, terminated, truncated, _ = ours.step(action)
        total, length, over = total + reward, length + 1, terminated or truncated
    scored = control.evaluate(agent, episodes=1, seed=7)
    assert (scored.returns, scored.lengths) == ([total], [length])


def test_the_preset_needs_both_the_game_and_the_cnn(pong):
    label = load_encoder(pong[0] / "ppo.zip").label
    assert resolve("BreakoutNoFrameskip-v4", encoder=label).env.atari
    assert resolve(PONG, encoder="conv 84x84x4") == resolve(PONG) != resolve(PONG, encoder=label)
    assert resolve("ALE/Pong-v5", encoder=label) == resolve("ALE/Pong-v5")


def test_the_zoo_trains_and_enjoys_with_the_manuals_yaml(pong):
    pytest.importorskip("rl_zoo3")
    folder = pong[0]
    (folder / "borrowed.yml").write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])

    def zoo(command, *words):
        start = [sys.executable, "-m", f"rl_zoo3.{command}", "--algo", "ppo", "--env", PONG, "-f", "logs"]
        subprocess.run([*start, *words], cwd=folder, check=True)

    zoo(
        "train",
        "--conf-file",
        "borrowed.yml",
        "-n",
        "128",
        "--eval-freq",
        "-1",
        "-params",
        "n_steps:16",
        "batch_size:128",
    )
    zoo("enjoy", "--no-render", "-n", "20")
    model = PPO.load(folder / "logs" / "ppo" / f"{PONG}_1" / f"{PONG}.zip")
    assert (model.observation_space.shape, model.n_envs, model.num_timesteps) == ((512,), 8, 128)
