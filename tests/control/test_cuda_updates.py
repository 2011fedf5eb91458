import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot.control.learning.fast import FastSAC
from latentpilot.control.learning.ppo import FastPPO

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

BOX = spaces.Box(-1, 1, (2,))
SPACES = [BOX, spaces.Discrete(3), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)]
STATES = np.random.default_rng(0).uniform(-1, 1, (200, 5)).astype(np.float32)


class Signs(gym.Env):
    """Pays 1 if the action's first number is positive exactly when the observation's is."""

    observation_space = spaces.Box(-1, 1, (5,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 5).astype(np.float32)
        return self.state, {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == (self.state[0] > 0))
        return self.reset()[0], reward, *(self.np_random.random(2) < 0.1).tolist(), {}


def make(kind, space=BOX, **settings):
    if issubclass(kind, SAC):
        settings = {"batch_size": 32, "buffer_size": 500, "n_steps": 3, "ent_coef": "auto_0.1", **settings}
    else:
        settings = {"batch_size": 50, "n_steps": 32, "n_epochs": 4, "ent_coef": 0.01, **settings}
    settings = {"learning_rate": 3e-3, "gamma": 0.5, "policy_kwargs": {"net_arch": [64, 64]}, **settings}
    model = kind("MlpPolicy", DummyVecEnv([lambda: Signs(space)] * 4), seed=0, device="cuda", **settings)
    model.set_logger(Logger(None, []))
    return model


def accuracy(model):
    actions = model.predict(STATES, deterministic=True)[0].reshape(len(STATES), -1)
    return ((actions[:, 0] > 0) == (STATES[:, 0] > 0)).mean()


@pytest.mark.parametrize("layer_norm", [False, True])
def test_sac_graph_equals_eager_calls(layer_norm, monkeypatch):
    def learn():
        # The replay wraps and the rate falls, long after capture.
        return make(FastSAC, layer_norm=layer_norm, learning_rate=lambda left: 3e-3 * left).learn(800)

    graphed = learn()
    monkeypatch.setattr("latentpilot.ae.device._EAGER_CALLS", float("inf"))
    eager = learn()
    assert graphed._learner.update._graphs and not eager._learner.update._graphs
    torch.testing.assert_close(graphed.policy.state_dict(), eager.policy.state_dict(), rtol=0, atol=0)


def test_sac_graph_matches_stock(monkeypatch):
    # A GPU's noise depends on the shape that is drawn, so both sides are given none.
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc)
    ours, stock = make(FastSAC).learn(140), make(SAC)
    stock.set_parameters(copy.deepcopy(ours.get_parameters()))
    stock.log_ent_coef.data.copy_(ours.log_ent_coef)
    stock.replay_buffer, stock._n_updates = ours.replay_buffer, ours._n_updates
    for model in (ours, stock):
        model.lr_schedule = lambda _: 1e-3
        torch.manual_seed(1)
        model.train(3, 32)
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3)
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), rtol=1e-3, atol=2e-5)


def test_sac_learns_and_its_zip_loads_on_a_cpu(tmp_path):
    make(FastSAC, layer_norm=True).learn(3000).save(tmp_path / "model.zip")
    loaded = SAC.load(tmp_path / "model.zip", DummyVecEnv([lambda: Signs(BOX)]), device="cpu")
    assert accuracy(loaded.learn(105)) > 0.85


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size", "ignore:You are trying to run PPO")
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_ppo_learns_and_its_graph_matches_stock(space):
    clips = {"clip_range": lambda left: 0.1 + 0.1 * left, "clip_range_vf": 0.3}
    ours, stock = make(FastPPO, space, **clips).learn(2560), make(PPO, space, **clips)
    assert accuracy(ours) > 0.85
    stock.set_parameters(copy.deepcopy(ours.get_parameters()))
    stock.rollout_buffer, stock._n_updates = copy.deepcopy(ours.rollout_buffer), ours._n_updates
    ours.logger.dump()
    for model in (ours, stock):
        model.lr_schedule, model._current_progress_remaining = lambda _: 1e-3, 0.5
        np.random.seed(1)
        model.train()
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-6)
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), rtol=1e-3, atol=2e-5)
