import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TQC, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_envs import Echo, Signs

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.control.config.resolve import resolve
from latentpilot.control.learners.build import build_model, choose_algorithm, greedy_policy
from latentpilot.control.learning.fast import FastDDPG, FastDQN, FastTD3
from latentpilot.data import LatentpilotError, Recipe
from latentpilot.data.envs.actions import map_actions

pytestmark = pytest.mark.usefixtures("one_thread")


def discrete():
    return Signs(spaces.Discrete(3))


@pytest.mark.parametrize(
    ("fast", "stock", "env", "settings"),
    [
        (FastTD3, TD3, Echo, {}),
        (FastTD3, TD3, Echo, {"layer_norm": True, "n_steps": 3, "policy_delay": 3, "tau": 0.2}),
        (FastDDPG, DDPG, Echo, {}),
        (FastDQN, DQN, discrete, {"train_freq": 1}),
        (FastDQN, DQN, discrete, {"n_steps": 2, "max_grad_norm": 0.05, "target_update_interval": 4, "tau": 0.5}),
    ],
)
def test_updates_match_stock(fast, stock, env, settings):
    def make(kind, policy, **options):
        small = {"policy_kwargs": {"net_arch": [32, 24]}, "batch_size": 32, "buffer_size": 500, "learning_starts": 60}
        model = kind(policy, DummyVecEnv([env] * 2), seed=0, device="cpu", learning_rate=3e-3, **small, **options)
        model.set_logger(Logger(None, []))
        return model

    ours = make(fast, "MlpPolicy", **settings).learn(100)
    theirs = make(stock, ours.policy_class, **{k: v for k, v in settings.items() if k != "layer_norm"})
    theirs.set_parameters(copy.deepcopy(ours.get_parameters()))
    theirs.replay_buffer, theirs._n_updates = ours.replay_buffer, ours._n_updates
    for model in (ours, theirs):
        model.logger.name_to_value.clear()
        for seed in range(6):
            torch.manual_seed(seed)
            model.train(1, 32)
    assert ours.logger.name_to_value == pytest.approx(theirs.logger.name_to_value, rel=1e-4)
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("algo", "stock", "sde", "steps"),
    [
        ("td3", TD3, False, 800),
        ("ddpg", DDPG, False, 600),
        ("dqn", DQN, False, 800),
        ("tqc", TQC, False, 500),
        ("sac", SAC, True, 600),
        ("a2c", A2C, False, 2000),
        ("a2c", A2C, True, 3000),
        ("ppo", PPO, True, 1500),
        ("recurrent-ppo", RecurrentPPO, False, 1000),
    ],
)
def test_each_algorithm_learns_and_its_policy_and_zip_act_as_it_does(tmp_path, algo, stock, sde, steps):
    space = spaces.Discrete(2) if algo in ("dqn", "recurrent-ppo") else spaces.Box(-1, 1, (1,))
    quick = {"hidden": [16], "gamma": 0.1, "learning_rate": 5e-3}
    replay = quick | {"learning_starts": 100, "batch_size": 32, "updates_per_step": 0.5, "buffer_size": 5000}
    sections = dict.fromkeys(("sac", "td3", "dqn"), replay) | {"a2c": quick, "agent": {"sde": sde}}
    settings = resolve("", overrides=sections | {"ppo": quick | {"rollout": 128, "epochs": 4, "lstm_size": 16}})
    model = build_model(DummyVecEnv([lambda: Signs(space)] * 4), settings, algo, 0, torch.device("cpu")).learn(steps)
    model.save(tmp_path / "model.zip")
    loaded, policy = stock.load(tmp_path / "model.zip"), greedy_policy(model, map_actions(space, Recipe("")))

    memory, state, right = policy.initial_memory(50), None, []
    for states in np.random.default_rng(0).uniform(-1, 1, (4, 50, 5)).astype(np.float32):
        ours, memory = policy(torch.from_numpy(states), memory)
        theirs, state = loaded.predict(states, state, deterministic=True)
        np.testing.assert_allclose(ours.ravel(), theirs.ravel(), atol=1e-5)
        right.append((theirs.ravel() > 0) == (states[:, 0] > 0))
    assert np.mean(right) > 0.8


@pytest.mark.parametrize(
    ("space", "agent", "message"),
    [
        (spaces.Discrete(3), {"algo": "td3"}, "TD3 cannot drive the discrete.*ppo, dqn, a2c or recurrent-ppo"),
        (spaces.Box(-1, 1), {"algo": "dqn"}, "DQN cannot drive the continuous.*sac, td3, ddpg"),
        (spaces.MultiBinary(2), {"algo": "dqn"}, "--algo ppo, a2c or recurrent-ppo"),
        (spaces.Discrete(3), {"algo": "ppo", "her": True}, r"--her needs\. Use --algo dqn\."),
        (spaces.Box(-1, 1), {"algo": "td3", "sde": True}, "gSDE.*sac, tqc, ppo"),
        (spaces.MultiBinary(2), {"her": True}, "No algorithm"),
    ],
)
def test_an_unfit_algorithm_names_those_that_fit(space, agent, message):
    with pytest.raises(LatentpilotError, match=message):
        choose_algorithm(resolve("Env", agent=agent), map_actions(space, Recipe("Env")))


@pytest.mark.parametrize("algo", ["td3", "a2c", "recurrent-ppo"])
def test_the_policy_changes_and_the_encoder_does_not(tmp_path, reach, reach_run, algo, monkeypatch):
    # The later policy is kept, whatever one episode says of it.
    monkeypatch.setattr("latentpilot.control.training.agent_trainer.pstdev", lambda _: np.inf)
    settings = {"workers": 1, "agent.evaluations": 1, "agent.eval_episodes": 1, "ppo.rollout": 64, "ppo.epochs": 1}
    encoder = load_encoder(reach_run.encoder)
    before, agents = copy.deepcopy(encoder.state_dict()), []
    for steps, resume in ((40, False), (300, True)):
        control.train_agent(reach, encoder, tmp_path, algo=algo, steps=steps, resume=resume, settings=settings)
        agents.append(control.load_agent(tmp_path))
    for (early, _), (late, _) in zip(*(agent.policy.layers for agent in agents), strict=True):
        assert not torch.equal(early, late)
    for frozen in (encoder, agents[1].policy_input.encoders["image"]):
        torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)
