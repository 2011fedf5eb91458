"""One step, from raw inputs to the env's action or to the latent, as a pure torch module that can be traced."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ...ae.encoder import Encoder
from ...data.envs.actions import ActionMap
from ...data.realtime.limit import Limit, approach
from ...data.schema import DESIRED, Schema
from ..agent.agent import Agent
from ..agent.drift import DriftDetector

MEMORY = "memory"


def blank_inputs(schema: Schema) -> list[Tensor]:
    """Frames as their source gives them, and each sensor as a float vector. A class is one number."""
    frames = {key: np.zeros(spec.shape, spec.dtype) for key, spec in schema.cameras.items()}
    sensors = {key: np.zeros(sensor.space.shape or 1, sensor.dtype) for key, sensor in schema.sensors.items()}
    return [torch.from_numpy(blank) for blank in (frames | sensors).values()]


def _batch(schema: Schema, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """`blank_inputs` as a batch of one, in the form that `PolicyInput.tensors` gives."""
    batch = {}
    for key, value in zip(schema.keys, inputs, strict=True):
        if spec := schema.cameras.get(key):
            value = (value if spec.dtype == "uint8" else value.float()).permute(spec.order).reshape(spec.hwc)
        batch[key] = value[None]
    return batch


def _buffers(*arrays: ArrayLike) -> list[Tensor]:
    return [nn.Buffer(torch.tensor(array)) for array in arrays]


class _ToEnv(nn.Module):
    """`ActionMap.to_env`, which is a linear map and a clip, but for classes that are chosen by their scores."""

    def __init__(self, actions: ActionMap) -> None:
        super().__init__()
        low, high = np.array(actions.low), np.array(actions.high)
        if actions.classes:
            matrix, offset = np.eye(len(low)), low
        elif actions.matrix:
            matrix, offset = np.array(actions.matrix), np.zeros(len(low))
        else:
            matrix, offset = np.diag((high - low) / 2).repeat(actions.widths, 1), (low + high) / 2
        self.matrix, self.offset, self.low, self.high = _buffers(matrix.T, offset, low, high)
        self.whole, self.scored, self.sources = _buffers(actions.whole, actions.widths > 1, actions.sources)
        self._shape, self._dtype = actions.shape, getattr(torch, actions.dtype)
        self._scores, self._rounds = not actions.matrix and actions.widths.max() > 1, actions.whole.any()

    def forward(self, choice: Tensor) -> Tensor:
        action = choice.double() @ self.matrix + self.offset
        if self._scores:
            action = torch.where(self.scored, self.low + choice[0][self.sources].argmax(1), action)
        action = torch.where(self.whole, action.round(), action) if self._rounds else action
        return action.clamp(self.low, self.high).to(self._dtype).reshape(self._shape)


class AgentStep(nn.Module):
    """`Agent.act` and `Agent.drift`, with all that an agent remembers in one vector, which is zeros after a reset.

    It holds for how many steps the choice has stood, the choice, the earlier latents, and the LSTM's state.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        interface = agent.interface
        self.schema, self._repeat = interface.schema, interface.recipe.repeat
        self.policy_input, self.policy, self.drift_detector = agent.policy_input, agent.policy, agent.drift_detector
        self.to_env = _ToEnv(interface.actions)
        self._limit = Limit(interface.actions, interface.recipe) if interface.recipe.realtime else None
        self._together = bool(interface.actions.matrix)
        self._history = self.policy_input.initial_state(1).shape
        self._sizes = [1, interface.actions.axes, self._history.numel(), self.policy.initial_memory(1).numel()]
        self.state = {MEMORY: torch.zeros(sum(self._sizes))}
        self.outputs = ["action", "next_memory", *(["drift"] if self.drift_detector else [])]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        batch, memory = _batch(self.schema, inputs[:-1]), inputs[-1][None]
        stood, choice, history, recurrent = memory.split(self._sizes, 1)
        seen, history = self.policy_input(batch, choice, history.reshape(self._history), stood[0] == 0)
        wish, recurrent = self.policy(seen, recurrent)
        if self._limit and self._limit.strain is not None:
            last = torch.where(stood == 0, torch.tensor(self._limit.first), choice)
            wish = approach(last, wish, torch.tensor(self._limit.strain).float(), self._together)
        parts = torch.ones(1, 1), wish.float(), history.flatten(1), recurrent
        decided = torch.cat([part for part in parts if part.numel()], 1)
        if self._repeat > 1:
            # Every step computes a decision, so every step takes the same time and has its own drift.
            holding = (stood > 0) & (stood < self._repeat)
            decided = torch.where(holding, torch.cat([stood + 1, memory[:, 1:]], 1), decided)
        action = self.to_env(decided[:, 1 : 1 + self._sizes[1]])
        return action, decided[0], *([self.drift_detector(batch).reshape(())] if self.drift_detector else [])


class EncoderStep(nn.Module):
    """The cameras' latents, one after another, and their drift."""

    def __init__(self, schema: Schema, encoders: Mapping[str, Encoder]) -> None:
        super().__init__()
        self.schema, self.encoders = schema, nn.ModuleList(encoders[key] for key in schema.cameras)
        self.drift_detector = DriftDetector.over({key: e for key, e in encoders.items() if key != DESIRED} or encoders)
        self.state: dict[str, Tensor] = {}
        self.outputs = ["latent", *(["drift"] if self.drift_detector else [])]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        batch = _batch(self.schema, inputs)
        latent = torch.cat([encoder(frames) for encoder, frames in zip(self.encoders, batch.values(), strict=True)], 1)
        return latent[0], *([self.drift_detector(batch).reshape(())] if self.drift_detector else [])


Step = AgentStep | EncoderStep
