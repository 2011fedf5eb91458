import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn
from toy_envs import Signs

from latentpilot.control.learners.build import end_episodes
from latentpilot.control.learning.ppo import FastPPO

SPACES = {
    "box": spaces.Box(-1, 1, (2,)),
    "discrete": spaces.Discrete(3),
    "multi-discrete": spaces.MultiDiscrete([2, 4]),
    "multi-binary": spaces.MultiBinary(2),
}

pytestmark = pytest.mark.usefixtures("one_thread")


def make(space, kind=FastPPO, **settings):
    defaults = {"n_steps": 32, "batch_size": 32, "n_epochs": 3, "learning_rate": 1e-2, "seed": 0, "device": "cpu"}
    model = kind(
        "MlpPolicy", DummyVecEnv([lambda: Signs(SPACES[space])] * 4), **{**defaults, **copy.deepcopy(settings)}
    )
    model.set_logger(Logger(None, []))
    return model


def collect(model):
    _, callback = model._setup_learn(1000)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model.rollout_buffer


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    "settings",
    [
        {"ent_coef": 0.1},
        {"clip_range": 0.05, "clip_range_vf": 0.05, "vf_coef": 0.9, "max_grad_norm": 100, "batch_size": 50},
        {
            "normalize_advantage": False,
            "policy_kwargs": {"net_arch": {"pi": [], "vf": [9] * 3}, "activation_fn": nn.ReLU},
        },
        {"batch_size": 127, "n_epochs": 1},
        {"target_kl": 1e-3},
    ],
    ids=["entropy", "clipped", "relu", "one-row-left", "early-stop"],
)
def test_update_matches_stock(space, settings):
    ours, stock = make(space, **settings).learn(128), make(space, PPO, **settings)
    stock.set_parameters(copy.deepcopy(ours.get_parameters()))
    stock.rollout_buffer, stock._n_updates = copy.deepcopy(collect(ours)), ours._n_updates
    ours.logger.dump()
    for model in (ours, stock):
        model.lr_schedule = lambda _: 5e-3
        np.random.seed(1)
        model.train()

    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-6)
    close = {"rtol": 1e-3, "atol": 2e-5}
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), **close)
    if "target_kl" in settings:
        assert ours._n_updates < 6
    else:
        torch.testing.assert_close(*([p.grad for p in model.policy.parameters()] for model in (ours, stock)), **close)


def test_rollout_matches_stock():
    # Both draw a Box's noise alike, so one seed gives the same actions.
    ours, stock = collect(make("box")), collect(make("box", PPO))
    for name in (
        "observations",
        "actions",
        "rewards",
        "episode_starts",
        "values",
        "log_probs",
        "advantages",
        "returns",
    ):
        np.testing.assert_allclose(getattr(ours, name), getattr(stock, name), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("space", ["discrete", "multi-discrete", "multi-binary"])
def test_actions_follow_the_stock_distribution(space):
    model = make(space)
    bias = model.policy.action_net.bias.data
    bias.copy_(torch.linspace(-1, 1.5, len(bias)))
    ours = np.concatenate([model._learner.explore(np.zeros((4, 5))) for _ in range(1000)])
    stock = model.predict(np.zeros((20_000, 5)))[0].reshape(20_000, -1)
    for choice in range(4):
        np.testing.assert_allclose((ours == choice).mean(0), (stock == choice).mean(0), atol=0.03)


@pytest.mark.parametrize("space", SPACES)
def test_learns(space):
    model = make(space, gamma=0.5, learning_rate=3e-3).learn(2000)
    states = np.random.default_rng(0).uniform(-1, 1, (200, 5))
    actions = model.predict(states, deterministic=True)[0].reshape(200, -1)
    assert ((actions[:, 0] > 0) == (states[:, 0] > 0)).mean() > 0.85


def test_learning_goes_on_from_a_reset_after_the_envs_are_lent_out():
    model = make("discrete")
    model.learn(10**9, lambda *_: model.num_timesteps < 140, reset_num_timesteps=False)
    model.env.reset()
    end_episodes(model)
    buffer = model.learn(128, reset_num_timesteps=False).rollout_buffer
    assert model.num_timesteps == 268
    assert buffer.episode_starts[0].all()
    np.testing.assert_array_equal(
        buffer.rewards[0], (buffer.actions[0, :, 0] > 0) == (buffer.observations[0, :, 0] > 0)
    )


WITHOUT_LATENTPILOT = """
import sys
sys.modules["latentpilot"] = None
import gymnasium, numpy as np, torch
from stable_baselines3 import PPO
torch.set_num_threads(1)
model = PPO.load("model.zip", gymnasium.make("Pendulum-v1"), device="cpu")
np.save("actions.npy", model.predict(np.eye(3), deterministic=True)[0])
model.learn(16)
assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {20}
"""


def test_the_zip_works_in_stock_sb3_without_latentpilot(tmp_path):
    model = FastPPO("MlpPolicy", "Pendulum-v1", n_steps=16, batch_size=16, device="cpu").learn(16)
    model.save(tmp_path / "model.zip")
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", WITHOUT_LATENTPILOT], cwd=tmp_path, check=True)
    expected = model.predict(np.eye(3), deterministic=True)[0]
    np.testing.assert_allclose(np.load(tmp_path / "actions.npy"), expected, atol=1e-6)


def test_unsupported_settings_are_refused():
    with pytest.raises(ValueError, match="FastPPO does not support gSDE"):
        make("box", use_sde=True)
