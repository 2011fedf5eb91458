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

# What an infinite reading becomes, such as a beam that hits nothing: in spreads from the mean, once those are known.
_INFINITE = 100.0


def standardised(schema: Schema, readings: Mapping[str, NDArray[Any]]) -> Schema:
    """Give each sensor its mean and spread. The two goals share theirs, as one may stand in for the other."""
    sensors = dict(schema.sensors)
    for key, sensor in sensors.items():
        if sensor.first_class is None and sensor.size:
            keys = GOALS if schema.goals and key in GOALS else [key]
            mean, std = _moments(np.concatenate([readings[each].reshape(-1, sensor.size) for each in keys]))
            sensors[key] = replace(sensor, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
    return replace(schema, sensors=sensors)


def _moments(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of each column's finite readings. No threshold is in the sensor's unit."""
    mean, std = np.zeros((2, rows.shape[1]))
    for index, column in enumerate(rows.T):
        if (finite := column[np.isfinite(column)].astype(float)).size:
            levels = np.unique(finite)
            mean[index] = finite.mean().clip(levels[0], levels[-1])
            # Counts, flags and cells keep their spacing, however seldom they change.
            std[index] = max(finite.std(), np.diff(levels).min()) if len(levels) > 1 else 0
    usual = np.quantile(std[std > 0], 0.5, method="lower") if std.any() else np.abs(mean).max() or 1.0
    # A number that stood still, but for a simulator's rounding, is most likely in the unit of the others.
    return mean, np.where(std > 1e-12 * usual, std, usual)


class Numbers(nn.Module):
    """A batch of values as a flat row each: classes become one-hot, and bounded numbers span -1..1."""

    place: Tensor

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
        # Only an empty tensor follows the module to its device: a large offset needs float64, which not all have.
        self.source, self.centre, self.scale = map(torch.from_numpy, (source, centre, scale))
        self.register_buffer("place", torch.empty(0))

    @classmethod
    def of(cls, sensor: Sensor) -> "Numbers":
        numbers = cls(sensor.space)
        if sensor.mean and sensor.std:
            numbers.centre, numbers.scale = torch.tensor([sensor.mean, sensor.std], dtype=torch.float64)
        return numbers

    def restore(self, rows: NDArray[Any]) -> NDArray[Any]:
        """A sensor's own values, for rows that `forward` gave."""
        centre, scale = self.centre.numpy(), self.scale.numpy()
        return centre[rows.argmax(1), None] if self._one_hot else rows.astype(float) * scale + centre

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(len(values), -1).to(torch.promote_types(values.dtype, torch.float32))
        if self._one_hot:
            return (values[:, self.source] == self.centre.to(values)).to(self.place)
        rows = ((values - self.centre.to(values)) / self.scale.to(values)).to(self.place)
        return torch.where(rows.isinf(), _INFINITE * rows.sign(), rows)
