"""Sensors and actions as a policy takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor, nn

from ...data.schema import GOALS, Schema, Sensor


def standardised(schema: Schema, readings: Mapping[str, NDArray[Any]]) -> Schema:
    """Give each sensor its mean and spread. The two goals share theirs, as one may stand in for the other."""
    sensors = dict(schema.sensors)
    for key, sensor in sensors.items():
        if sensor.first_class is None and sensor.size:
            keys = GOALS if schema.goals and key in GOALS else [key]
            rows = np.concatenate([readings[each].reshape(-1, sensor.size) for each in keys]).astype(float)
            mean, std = np.nanmean(rows, 0), np.nanstd(rows, 0)
            # Whole numbers are counts, flags or cells, and keep their spacing. So does what has hardly moved.
            whole = (np.nan_to_num(rows) % 1 == 0).all(0)
            std = np.where(whole, np.maximum(std, 1), np.where(std > 1e-5 * (1 + np.abs(mean)), std, 1))
            sensors[key] = replace(sensor, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
    return replace(schema, sensors=sensors)


class Numbers(nn.Module):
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

    @classmethod
    def of(cls, sensor: Sensor) -> "Numbers":
        numbers = cls(sensor.space)
        if sensor.mean and sensor.std:
            numbers.centre, numbers.scale = torch.tensor(sensor.mean), torch.tensor(sensor.std)
        return numbers

    def restore(self, rows: NDArray[Any]) -> NDArray[Any]:
        """A sensor's own values, for rows that `forward` gave."""
        centre, scale = self.centre.cpu().numpy(), self.scale.cpu().numpy()
        return centre[rows.argmax(1), None] if self._one_hot else rows.astype(float) * scale + centre

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(len(values), -1).to(self.centre)
        return (values[:, self.source] == self.centre).float() if self._one_hot else (values - self.centre) / self.scale
