"""From an observation to the policy's input. Training, `Agent.act` and `VecEncode` all go through here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from ..ae.encoder import Encoder
from ..ae.prepare import as_tensor
from ..data.errors import LatentpilotError
from ..data.schema import Observation, Schema


class _Numbers(nn.Module):
    """A batch of values as a flat row each: classes become one-hot, and bounded numbers span -1..1."""

    source: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__()
        self._one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            source = np.repeat(np.arange(len(counts)), counts)
            centre = np.concatenate([np.arange(count) for count in counts]) + np.ravel(space.start)[source]
            scale = np.ones(len(source))
        else:
            source = np.arange(int(np.prod(space.shape or ())))
            centre, scale = np.zeros(len(source)), np.ones(len(source))
            if isinstance(space, spaces.Box) and space.is_bounded():
                low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
                centre, scale = (low + high) / 2, np.where(high > low, (high - low) / 2, 1)
        self.size = len(source)
        self.register_buffer("source", torch.from_numpy(source))
        self.register_buffer("centre", torch.from_numpy(centre).float())
        self.register_buffer("scale", torch.from_numpy(scale).float())

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(len(values), -1).to(self.centre)
        return (values[:, self.source] == self.centre).float() if self._one_hot else (values - self.centre) / self.scale


class PolicyInput(nn.Module):
    """A pure, batched function: (observation, last action, state, reset) to (input, state).

    The input is the cameras' latents, then each change between the last `history` of them, then the last action,
    then the other sensors. With `history=1` there are no changes and no last action.
    """

    motion: Tensor

    def __init__(
        self, schema: Schema, encoders: Mapping[str, Encoder], action_space: spaces.Space[Any], history: int
    ) -> None:
        super().__init__()
        if history < 1:
            raise LatentpilotError(f"history counts the current frame, so it must be 1 or more, not {history}.")
        self.schema, self.history = schema, history
        self.encoders = {key: encoders[key] for key in schema.cameras}
        self._registered = nn.ModuleList(self.encoders.values())
        self._action = _Numbers(action_space)
        self._sensors = nn.ModuleList(_Numbers(sensor.space) for sensor in schema.sensors.values())
        motion = [value for encoder in self.encoders.values() for value in encoder.info.statistics.motion]
        self.register_buffer("motion", torch.tensor(motion))
        self.action_shape = action_space.shape or ()
        self.image_size = len(motion) * history
        sensor_size = sum(sensor.size for sensor in schema.sensors.values())
        self.size = self.image_size + (self._action.size if history > 1 else 0) + sensor_size
        self.to(next(iter(self.encoders.values())).mean.device)

    def initial_state(self, count: int) -> Tensor:
        """Earlier latents (count, history - 1, latent_dim), newest first."""
        return self.motion.new_zeros(count, self.history - 1, len(self.motion))

    def tensors(self, observation: Observation) -> dict[str, Tensor]:
        """A batch of observations, as `Schema.select` gives it, in the form that `forward` takes."""
        cameras = self.schema.cameras
        return {
            key: as_tensor(cameras[key].channels_last(value) if key in cameras else value)
            for key, value in observation.items()
        }

    def forward(
        self, observation: Mapping[str, Tensor], last_action: Tensor, state: Tensor, reset: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Where `reset` is true, the observation opens an episode, and state and last action are ignored."""
        latent = torch.cat([encoder(observation[key]) for key, encoder in self.encoders.items()], 1)
        parts = [latent]
        if self.history > 1:
            fresh, now = reset.to(latent.device)[:, None], latent[:, None]
            recent = torch.cat([now, torch.where(fresh[..., None], now, state)], 1)
            # asinh keeps usual changes as they are, and tames a keypoint's jump to another object.
            parts.append(torch.asinh((recent[:, :-1] - recent[:, 1:]) / self.motion).flatten(1))
            parts.append(torch.where(fresh, 0, self._action(last_action)))
            state = recent[:, :-1]
        parts += [numbers(observation[key]) for key, numbers in zip(self.schema.sensors, self._sensors, strict=True)]
        return torch.cat(parts, 1), state

    @torch.no_grad()
    def advance(
        self, observation: Observation, last_action: NDArray[Any], state: Tensor, reset: NDArray[np.bool_]
    ) -> tuple[Tensor, Tensor]:
        """`forward`, for NumPy batches."""
        return self(self.tensors(observation), as_tensor(last_action), state, torch.from_numpy(reset))
