import time

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot.control.learning.fast import FastSAC
from latentpilot.control.learning.overlap import Overlap


class Watched(DummyVecEnv):
    """Records how far `count()` moves while each step is pending."""

    def __init__(self, delay=0.0):
        super().__init__([lambda: gym.make("Pendulum-v1", max_episode_steps=9)] * 2)
        self.delay, self.count, self.during = delay, lambda: 0, []

    def step_async(self, actions):
        self.before = self.count()
        super().step_async(actions)

    def step_wait(self):
        self.during.append(self.count() - self.before)
        time.sleep(self.delay)
        return super().step_wait()


class StopAt(BaseCallback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def _on_step(self):
        return self.num_timesteps < self.steps

    def _on_training_end(self):
        self.updates_at_end = self.model._n_updates


def make(venv, seed=0, **settings):
    small = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 8, "buffer_size": 100, "learning_starts": 6}
    model = FastSAC("MlpPolicy", venv, seed=seed, device="cpu", train_freq=3, gradient_steps=5, **small, **settings)
    venv.count = lambda: model._n_updates
    return model


@pytest.mark.parametrize(("overlap", "during"), [(True, [0] * 6 + [2, 2, 1] * 2), (False, [0] * 12)])
def test_updates_are_spread_over_the_pending_steps(overlap, during):
    venv = Watched()
    model = make(venv, overlap=overlap).learn(24)
    assert venv.during == during
    assert model._n_updates == 15


def test_nothing_is_left_queued_when_a_callback_stops_learning():
    stop = StopAt(14)
    model = make(Watched()).learn(10**9, stop)
    assert stop.updates_at_end == 5
    model.train(2, 8)
    assert model._n_updates == 7


def test_the_seed_and_not_the_envs_speed_decides_the_weights():
    first, slow, other = (
        make(Watched(delay), seed).learn(60).actor.mu.weight for delay, seed in [(0, 0), (0.003, 0), (0, 1)]
    )
    assert torch.equal(first, slow)
    assert not torch.equal(first, other)


def test_an_interrupted_update_leaves_no_step_pending():
    def interrupt(_):
        raise KeyboardInterrupt

    venv = Watched()
    overlap = Overlap(venv, interrupt, lambda _: None)
    overlap.reset()
    overlap.defer([0], steps=1)
    with pytest.raises(KeyboardInterrupt):
        overlap.step(torch.zeros(2, 1).numpy())
    assert len(venv.during) == 1
