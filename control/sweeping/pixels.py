"""The baseline that learns from pixels end to end: Stable-Baselines3's own update, with its CNN."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import Tensor, nn

from ...ae.device import pick_device
from ...ae.encoder import Encoder, EncoderInfo, Statistics
from ...ae.outside.module import ModuleArchitecture, ModuleNetwork
from ...ae.training.cameras import group_cameras
from ...data.dataset.reader import Dataset
from ...data.dataset.record import record
from ...data.envs.pool import EnvPool
from ...data.schema import Observation
from ...data.spec import FrameSpec
from ...data.system.budget import Budget
from ..agent.policy_input import PolicyInput
from ..config.settings import Settings
from ..learners.build import build_learner, choose_algorithm
from ..training.checks import check_room
from ..training.collector import PoolCollector
from ..training.env_trainer import EnvTrainer
from ..training.evaluator import Evaluator
from ..training.schedule import EvalSchedule
from ..training.train import build_replay

# They settle the frames' range and kind, as a dataset does for an encoder.
_SAMPLE_FRAMES = 50
# The CNN's three convolutions leave nothing of a smaller frame.
_LEAST_SIDE = 36
_FEATURES = 512


def _flattener(spec: FrameSpec) -> Encoder:
    """Its "latent" is the frame as an encoder would see it."""
    shape = ModuleArchitecture(size := spec.hwc[2] * math.prod(spec.seen))
    return Encoder(
        EncoderInfo(spec, shape, Statistics((0.0,) * size, (1.0,) * size, (1.0,) * size)),
        ModuleNetwork(shape, nn.Flatten()),
    )


class _FrameStack(PolicyInput):
    """The earlier frames themselves, in place of their changes."""

    dtype = "float16"

    def changes(self, recent: Tensor) -> Tensor:
        return recent[:, 1:].flatten(1)


class _Cnn(BaseFeaturesExtractor):
    """The network of `CnnPolicy` for each camera's stack in a flat input. The rest of the input passes through."""

    def __init__(self, space: spaces.Box, shapes: Sequence[tuple[int, int, int]], history: int) -> None:
        self._shapes, self._history, self._pixels = shapes, history, history * sum(map(math.prod, shapes))
        super().__init__(space, _FEATURES * len(shapes) + space.shape[0] - self._pixels)
        self._sizes = [[max(_LEAST_SIDE, side) for side in shape[1:]] for shape in shapes]
        stacks = (
            spaces.Box(0, 1, (history * shape[0], *size)) for shape, size in zip(shapes, self._sizes, strict=True)
        )
        self.networks = nn.ModuleList(NatureCNN(stack, _FEATURES, normalized_image=True) for stack in stacks)

    def forward(self, inputs: Tensor) -> Tensor:
        cameras = (
            inputs[:, : self._pixels].unflatten(1, (self._history, -1)).split(list(map(math.prod, self._shapes)), 2)
        )
        features = [
            network(F.interpolate(pixels.reshape(len(inputs), -1, *shape[1:]), size))
            for network, pixels, shape, size in zip(self.networks, cameras, self._shapes, self._sizes, strict=True)
        ]
        return torch.cat([*features, inputs[:, self._pixels :]], 1)


class _Pilot:
    def __init__(self, policy: Any, inputs: PolicyInput) -> None:
        self._policy, self._inputs = policy, inputs
        self._state, self._choice = inputs.initial_state(1), np.zeros((1, *inputs.action_shape), np.float32)
        self.reset()

    def reset(self) -> None:
        self._fresh, self._memory = np.ones(1, bool), None

    def act(self, observation: Observation) -> NDArray[Any]:
        batch = {key: value[None] for key, value in observation.items()}
        seen, self._state = self._inputs.advance(batch, self._choice, self._state, self._fresh)
        self._choice, self._memory = self._policy.predict(seen.numpy(), self._memory, self._fresh, deterministic=True)
        self._fresh = np.zeros(1, bool)
        return self._choice[0]


class PixelAgent(EnvTrainer):
    """It has the replay, the schedules and the evaluations of an agent on latents, and ends as its best policy."""

    def __init__(self, pool: EnvPool, settings: Settings, folder: Path, budget: Budget, seed: int, device: str) -> None:
        sample = record(pool, folder / "sample", _SAMPLE_FRAMES, seed=seed, force=True)
        specs = {
            key: group.spec for group in group_cameras(Dataset(sample.dataset), settings.ae, {}) for key in group.keys
        }
        collector, algo, history = (
            PoolCollector(pool, seed),
            choose_algorithm(settings, pool.actions),
            settings.agent.history,
        )
        collector.steps = sample.env_steps
        schema = replace(collector.measure_sensors(budget.steps), goals=False)
        encoders = {key: _flattener(specs[key]) for key in schema.cameras}
        self._inputs = inputs = _FrameStack(schema, encoders, pool.actions.space, history)
        shapes = [(each.spec.hwc[2], *each.spec.seen) for each in encoders.values()]
        cnn = {"features_extractor_class": _Cnn, "features_extractor_kwargs": {"shapes": shapes, "history": history}}
        check_room(pool, settings, algo, budget, folder, 2 * sum(map(math.prod, shapes)), keeps_frames=False)
        # A full replay of pixels is too large even to reserve. An episode has one row more than decisions.
        replay = build_replay(pool, inputs, settings, algo, seed, 2 * budget.steps / pool.recipe.repeat)
        learner = build_learner(settings, algo, inputs.size, pool.actions, len(pool), seed, pick_device(device), cnn)
        schedule = EvalSchedule(budget, collector, settings.agent.evaluations)
        super().__init__(Evaluator(collector, schedule, settings.agent.eval_episodes, seed), replay, learner, folder)
        self.keep()

    def pilots(self, pool: EnvPool) -> list[_Pilot]:
        return [_Pilot(self.learner.network, self._inputs) for _ in range(len(pool))]

    def player(self) -> "PixelAgent":
        return self

    def keep(self) -> None:
        self._kept = copy.deepcopy(self.learner.network.state_dict())

    def train(self) -> None:
        self.run("pixels")
        self.learner.network.load_state_dict(self._kept)
