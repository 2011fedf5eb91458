"""The baseline that learns from pixels end to end: Stable-Baselines3's own algorithm, with its CNN."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from ...ae.device import pick_device
from ...ae.preprocess import Prepare, as_tensor
from ...ae.training.cameras import group_cameras
from ...data.dataset.reader import Dataset
from ...data.dataset.record import record
from ...data.envs.pool import EnvPool, env_seeds
from ...data.schema import Observation, Schema
from ...data.spec import FrameSpec
from ...data.system.budget import Budget
from ...data.system.resources import check_memory
from ..agent.numbers import Numbers
from ..agent.play import play
from ..config.settings import Settings
from ..learning.algorithms import build_cnn_model, choose_algorithm, end_episodes, replay_settings, section_name
from ..learning.logs import Logs
from ..learning.off_policy import fitting_scale
from ..learning.pace import Pace
from ..learning.schedules import Schedules
from ..pool_env import PoolVecEnv
from ..training.sensors import measure_sensors

# They settle the frames' range and kind, as a dataset does for an encoder.
_SAMPLE_FRAMES = 50
# The CNN's three convolutions leave nothing of a smaller frame.
_LEAST_SIDE = 36


class _View:
    """Frames as the encoder would see them, but as bytes, and standardised sensors. A lone camera is a bare array."""

    def __init__(self, schema: Schema, specs: Mapping[str, FrameSpec]) -> None:
        self._schema, self._prepare = schema, {key: Prepare(spec) for key, spec in specs.items()}
        self._numbers = {key: Numbers.of(sensor) for key, sensor in schema.sensors.items()}
        self._sizes = {key: [max(_LEAST_SIDE, side) for side in spec.seen] for key, spec in specs.items()}
        parts = {key: spaces.Box(0, 255, (specs[key].hwc[2], *size), np.uint8) for key, size in self._sizes.items()}
        parts |= {key: spaces.Box(-np.inf, np.inf, (numbers.size,)) for key, numbers in self._numbers.items()}
        self.space: Any = spaces.Dict(dict(parts)) if len(parts) > 1 else next(iter(parts.values()))

    def __call__(self, batch: Observation) -> Any:
        parts = {key: numbers(as_tensor(batch[key])).numpy() for key, numbers in self._numbers.items()}
        for key, prepare in self._prepare.items():
            images = prepare(as_tensor(self._schema.cameras[key].channels_last(batch[key])))
            parts[key] = F.interpolate(images, self._sizes[key]).clamp_(0, 1).mul_(255).round_().byte().numpy()
        return parts if len(parts) > 1 else next(iter(parts.values()))

    def one(self, observation: Observation) -> Any:
        """As a batch of one."""
        return self({key: value[None] for key, value in observation.items()})


class _Viewed(VecEnvWrapper):
    def __init__(self, venv: VecEnv, view: _View) -> None:
        super().__init__(venv, view.space)
        self._view, self.reward_scale = view, 1.0

    def reset(self) -> Any:
        return self._view(self.venv.reset())  # pyright: ignore[reportArgumentType]

    def step_wait(self) -> VecEnvStepReturn:
        batch, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            last = self._view.one(infos[index]["terminal_observation"])
            last = {key: value[0] for key, value in last.items()} if isinstance(last, dict) else last[0]
            infos[index]["terminal_observation"] = last
        return self._view(batch), self.reward_scale * rewards, dones, infos  # pyright: ignore[reportArgumentType]


class _Pilot:
    def __init__(self, policy: Any, view: _View, history: int) -> None:
        self._policy, self._view = policy, view
        self._stack: Any = StackedObservations(1, history, view.space, "first")
        self.reset()

    def reset(self) -> None:
        self._fresh, self._memory = True, None

    def act(self, observation: Observation) -> NDArray[Any]:
        seen = self._view.one(observation)
        seen = self._stack.reset(seen) if self._fresh else self._stack.update(seen, np.zeros(1, bool), [{}])[0]
        choice, self._memory = self._policy.predict(seen, self._memory, np.array([self._fresh]), deterministic=True)
        self._fresh = False
        return choice[0]


class PixelAgent(BaseCallback):
    """It has the schedules and the evaluations of an agent on latents, and likewise keeps its best policy."""

    def __init__(self, pool: EnvPool, settings: Settings, folder: Path, budget: Budget, seed: int, device: str) -> None:
        super().__init__()
        sample = record(pool, folder / "sample", _SAMPLE_FRAMES, seed=seed, force=True)
        groups = group_cameras(Dataset(sample.dataset), settings.ae, {})
        self.env = PoolVecEnv(pool, seed)
        self.env.env_steps = sample.env_steps
        specs = {key: group.spec for group in groups for key in group.keys}
        self._view = _View(measure_sensors(self.env, seed, budget.steps), specs)
        algo, self._agent = choose_algorithm(settings, pool.actions), settings.agent
        replay = replay_settings(settings, algo)
        self._viewed, self._unscaled = _Viewed(self.env, self._view), replay
        venv = VecFrameStack(self._viewed, settings.agent.history, "first")
        if replay:
            rows = math.ceil(min(replay.buffer_size, budget.steps / pool.recipe.repeat + len(pool)))
            advice = f"Make it smaller with --set {section_name(algo)}.buffer_size=N."
            check_memory(2 * rows * spaces.flatdim(venv.observation_space), "The replay of pixels", advice)
            settings = replace(settings, **{section_name(algo): replace(replay, buffer_size=rows)})
        self._algorithm = build_cnn_model(venv, settings, algo, seed, pick_device(device))
        self._schedules, self._budget = Schedules(self._algorithm, settings), budget
        self._pace = Pace(self.env, budget, settings.agent.eval_episodes, 0)
        self._seeds = env_seeds(seed, "select", settings.agent.eval_episodes)
        self._logs = Logs(folder, self.env)
        self._algorithm.set_logger(self._logs.logger)

    def pilots(self, pool: EnvPool) -> list[_Pilot]:
        return [_Pilot(self._algorithm.policy, self._view, self._agent.history) for _ in range(len(pool))]

    def train(self) -> None:
        policy, best, kept, weights = self._algorithm.policy, -math.inf, None, {}
        for stretch in range(1, self._agent.evaluations + 1):
            self._until = stretch / self._agent.evaluations
            self._algorithm.learn(2**62, self, log_interval=None, reset_num_timesteps=False)  # pyright: ignore[reportArgumentType]
            end_episodes(self._algorithm)
            episodes = play(self.env.pool, self, self._seeds, Budget())
            self._logs.write(self._budget.elapsed, episodes)
            if (score := fmean(episode.total_reward for episode in episodes)) >= best:
                best, kept, weights = score, self.env.env_steps, copy.deepcopy(policy.state_dict())
            if self._pace.over():
                break
        policy.load_state_dict(weights)
        self._logs.close(kept)

    def _on_rollout_start(self) -> None:
        self._may_pause = True

    def _on_rollout_end(self) -> None:
        model: Any = self._algorithm
        if self._unscaled and model.num_timesteps > model.learning_starts:
            rewards = torch.from_numpy(model.replay_buffer.rewards[: model.replay_buffer.size()])
            self._viewed.reward_scale = self._unscaled.reward_scale or fitting_scale(rewards)
            rewards.mul_(self._viewed.reward_scale)
            self._unscaled = None

    def _on_step(self) -> bool:
        if self._schedules.advance(used := self._pace.used()):
            self._logs.write(self._budget.elapsed)
        pause, self._may_pause = self._may_pause and used >= self._until, False
        return not (pause or self._pace.over())
