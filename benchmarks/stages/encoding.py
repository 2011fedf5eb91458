"""`VecEncode` beside what DonkeyCar users run: an autoencoder in a wrapper around each env."""

import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot.ae import load_encoder
from latentpilot.ae.outside.donkey import DonkeyArchitecture, DonkeyAutoencoder
from latentpilot.control import VecEncode

from .autoencoder import train_ours, tub
from .timing import race


class Camera(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (120, 160, 3), np.uint8), spaces.Box(-1, 1, (2,))

    def __init__(self, frame):
        self.frame = frame

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        return self.frame, 0.0, False, False, {}


class PerEnv(gym.ObservationWrapper):
    def __init__(self, env, network):
        super().__init__(env)
        self.network, self.observation_space = network, spaces.Box(-np.inf, np.inf, (32,))

    @torch.inference_mode()
    def observation(self, frame):
        device = next(self.network.parameters()).device
        return self.network(torch.from_numpy(frame[None, 40:]).to(device).permute(0, 3, 1, 2) / 255)[0].cpu().numpy()


def wrappers(options):
    """Both give the bare latent of the lower 80 rows."""
    with tub(options) as (dataset, test), tempfile.TemporaryDirectory() as folder:
        encoder = load_encoder(train_ours(dataset, Path(folder), 5, options.device), device=options.device)
    network = DonkeyAutoencoder(DonkeyArchitecture(32)).to(options.device, memory_format=torch.channels_last)
    for envs in (1, 8, 64):
        theirs = DummyVecEnv([lambda: PerEnv(Camera(test[0]), network)] * envs)
        ours = VecEncode(DummyVecEnv([partial(Camera, test[0])] * envs), encoder, history=1)
        steps, actions = max(4, 200 // envs), np.zeros((envs, 2))
        sides = (partial(_step, venv, actions, steps) for venv in (theirs, ours))
        yield race(
            f"`VecEncode` step, {envs} env(s), 80×160", "per-env DonkeyCar encoder", *sides, steps, options.rounds
        )


def _step(venv, actions, steps):
    for _ in range(steps):
        venv.step(actions)
