import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn
from toy_envs import Echo

from latentpilot.control.learning.fast import FastSAC

pytestmark = pytest.mark.usefixtures("one_thread")


def make(kind=FastSAC, policy="MlpPolicy", env=Echo, **settings):
    defaults = {"policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 32, "buffer_size": 5000, "learning_starts": 60}
    model = kind(policy, DummyVecEnv([env] * 2), **{**defaults, "seed": 0, "device": "cpu", **settings})
    model.set_logger(Logger(None, []))
    return model


def train_both(ours, stock, steps):
    """Train on the same batches and noise, and return the gradients that stock's critics were stepped with."""
    stock.replay_buffer = ours.replay_buffer
    critic_grads = []

    def keep(*_):
        # Stock's actor step goes on to add to these.
        critic_grads[:] = [parameter.grad.clone() for parameter in stock.critic.parameters()]

    stock.critic.optimizer.register_step_pre_hook(keep)
    for model in (ours, stock):
        torch.manual_seed(1)
        if model is stock:
            stock.replay_buffer.prepare(steps, 32)
        model.train(steps, 32)
    return critic_grads


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_steps": 3, "gamma": 0.9, "ent_coef": "auto_0.1", "target_entropy": -0.5},
        {"ent_coef": 0.2, "tau": 0.3, "target_update_interval": 2},
        {"policy_kwargs": {"net_arch": []}},
        {"policy_kwargs": {"net_arch": {"pi": [24], "qf": [16, 40, 8]}, "n_critics": 3}},
        {"policy_kwargs": {"net_arch": [64, 64], "activation_fn": nn.Tanh, "n_critics": 1}},
        {"policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"betas": (0.5, 0.9), "weight_decay": 0.1}}},
        {"layer_norm": True, "n_steps": 2},
        {"layer_norm": True, "policy_kwargs": {"net_arch": [20, 12, 28]}},
    ],
    ids=str,
)
def test_update_matches_stock(settings):
    ours = make(**copy.deepcopy(settings), learning_rate=3e-3).learn(100)
    stock = make(SAC, ours.policy_class, **{k: v for k, v in settings.items() if k != "layer_norm"})
    stock.set_parameters(copy.deepcopy(ours.get_parameters()))
    if ours.log_ent_coef is not None:
        stock.log_ent_coef.data.copy_(ours.log_ent_coef)
    stock._n_updates = ours._n_updates
    ours.lr_schedule = stock.lr_schedule = lambda _: 1e-3

    critic_grads = train_both(ours, stock, steps=3)

    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-4)
    close = {"rtol": 1e-3, "atol": 2e-5}
    torch.testing.assert_close([p.grad for p in ours.critic.parameters()], critic_grads, **close)
    torch.testing.assert_close(*([p.grad for p in model.actor.parameters()] for model in (ours, stock)), **close)
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), **close)
    torch.testing.assert_close(ours.log_ent_coef, stock.log_ent_coef)


def test_a_clamped_log_std_gets_no_gradient():
    ours, stock = make(gradient_steps=0).learn(60), make(SAC)
    ours.actor.log_std.bias.data[0] = 5
    stock.policy.load_state_dict(ours.policy.state_dict())
    train_both(ours, stock, steps=1)
    assert ours.actor.log_std.bias.grad[0] == 0
    torch.testing.assert_close(ours.actor.log_std.bias.grad, stock.actor.log_std.bias.grad, rtol=1e-3, atol=1e-5)


def test_reward_scale_equals_scaling_the_rewards():
    scaled = make(reward_scale=0.25).learn(100)
    plain = make(env=lambda: gym.wrappers.TransformReward(Echo(), lambda reward: reward / 4))
    torch.testing.assert_close(plain.learn(100).policy.state_dict(), scaled.policy.state_dict())


def test_layer_norm_is_in_the_critics_hidden_layers_only():
    model = make(layer_norm=True)
    assert [type(layer) for layer in model.actor.latent_pi] == [nn.Linear, nn.ReLU] * 2
    for network in (*model.critic.q_networks, *model.critic_target.q_networks):
        assert [type(layer) for layer in network] == [nn.Linear, nn.LayerNorm, nn.ReLU] * 2 + [nn.Linear]


def test_exploration_matches_predict():
    model = make().learn(80)
    torch.manual_seed(2)
    actions, stored = model._sample_action(0, None, 2)
    torch.manual_seed(2)
    np.testing.assert_allclose(actions, model.predict(model._last_obs)[0], atol=1e-6)
    np.testing.assert_allclose(stored, actions / 2, atol=1e-6)


def test_learns():
    model = make(layer_norm=True, learning_rate=5e-3, gamma=0.5, ent_coef="auto_0.1", n_steps=2).learn(2000)
    states = np.random.default_rng(0).uniform(-0.8, 0.8, (200, 5)).astype(np.float32)
    # A policy that ignores its input is off by 0.8.
    assert np.abs(model.predict(states, deterministic=True)[0] - 2 * states[:, :2]).mean() < 0.2


def test_a_schedule_swapped_in_by_a_callback_takes_effect():
    model, frozen = make(), {}

    def freeze(*_):
        if model.num_timesteps == 80:
            model.lr_schedule = lambda _: 0.0
            frozen.update(copy.deepcopy(model.actor.state_dict()))
        return True

    model.learn(120, freeze)
    assert model._n_updates == 30
    torch.testing.assert_close(dict(model.actor.state_dict()), frozen, rtol=0, atol=0)


def test_lending_the_envs_out_leaves_no_false_transition():
    model = make(n_steps=1)
    for stop in (10, 30, 50):
        model.learn(10**9, lambda *_, stop=stop: model.num_timesteps < stop, reset_num_timesteps=False)
        model.env.reset()
        model.end_episodes()
    batch = model.replay_buffer.sample(500)
    expected = -(2 * batch.actions - 2 * batch.observations[:, :2]).abs().mean(1, keepdim=True)
    assert model.replay_buffer.size() == 22
    torch.testing.assert_close(batch.rewards, expected)


def test_saving_and_loading_changes_nothing_about_further_updates(tmp_path):
    model = make(layer_norm=True, n_steps=3, reward_scale=0.5).learn(100)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "replay.pkl")
    loaded = FastSAC.load(tmp_path / "model.zip", DummyVecEnv([Echo] * 2), device="cpu")
    loaded.load_replay_buffer(tmp_path / "replay.pkl")
    loaded.set_logger(Logger(None, []))
    for each in (model, loaded):
        torch.manual_seed(1)
        each.train(3, 32)
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


WITHOUT_LATENTPILOT = """
import sys
sys.modules["latentpilot"] = None
import gymnasium, numpy as np, torch
from stable_baselines3 import SAC
torch.set_num_threads(1)
for name in sys.argv[1:]:
    model = SAC.load(name, device="cpu", env=gymnasium.make("Pendulum-v1"))
    np.save(name + ".npy", model.predict(np.eye(3), deterministic=True)[0])
    model.learn(5, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.critic.optimizer.state.values()} == {15}
"""


def test_the_zip_works_in_stock_sb3_without_latentpilot(tmp_path):
    models = {}
    for name, settings in {"plain": {"ent_coef": 0.1}, "normed": {"layer_norm": True, "n_steps": 3}}.items():
        model = FastSAC("MlpPolicy", "Pendulum-v1", learning_starts=20, batch_size=8, device="cpu", **settings)
        model.learn(30).save(tmp_path / name)
        models[name] = model
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", WITHOUT_LATENTPILOT, *models], cwd=tmp_path, check=True
    )
    for name, model in models.items():
        expected = model.predict(np.eye(3), deterministic=True)[0]
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_sde": True}, "gSDE"),
        ({"policy": "CnnPolicy"}, "CnnPolicy"),
        ({"policy_kwargs": {"activation_fn": nn.ELU}}, "ELU"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.SGD}}, "Adam"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "amsgrad"),
        ({"replay_buffer_kwargs": {"handle_timeout_termination": False}}, "handle_timeout_termination"),
    ],
)
def test_unsupported_settings_are_refused(settings, named):
    with pytest.raises(ValueError, match=f"FastSAC does not support.*{named}"):
        make(**settings)


def test_unsupported_envs_are_refused():
    keyed = Echo()
    keyed.observation_space = spaces.Dict({"state": Echo.observation_space})
    with pytest.raises(ValueError, match=r"flat Box.*Dict"):
        FastSAC("MlpPolicy", keyed)
    with pytest.raises(ValueError, match="VecNormalize"):
        FastSAC("MlpPolicy", VecNormalize(DummyVecEnv([Echo])), buffer_size=10).learn(1)
