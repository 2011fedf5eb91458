"""From an observation to the policy's input. Training, `Agent.act` and `VecEncode` all go through here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor, nn

from ...ae.encoder import Encoder
from ...ae.onnx_runtime import onnx_encoder
from ...ae.preprocess import as_tensor
from ...data.errors import LatentpilotError
from ...data.schema import ACHIEVED, DESIRED, GOALS, Observation, Schema, Sensor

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


def goal_gap(achieved: Tensor, desired: Tensor) -> Tensor:
    """Magnifies small differences, on which the last of the reward depends."""
    return torch.asinh(4 * (desired - achieved))


def _same(first: Encoder, second: Encoder) -> bool:
    """Whether two encoders are one, though a file holds it once for each camera."""
    if first is second:
        return True
    ours, theirs = first.state_dict().values(), second.state_dict().values()
    return first.info == second.info and bool(ours) and all(map(torch.equal, ours, theirs))


class PolicyInput(nn.Module):
    """A pure, batched function: (observation, last action, state, reset) to (input, state).

    The input is the cameras' latents, then each change between the last `history` of them, then the last action,
    then the other sensors. With `history=1` there are no changes and no last action. If the schema has goals, the
    achieved and the desired one come last, `goal_size` numbers each, and have no history. Their gap may precede them.
    Only the encoders compute on their device; all else is on the CPU.
    """

    motion: Tensor
    # In which a replay holds inputs.
    dtype = "float32"

    def __init__(
        self, schema: Schema, encoders: Mapping[str, Encoder], action_space: spaces.Space[Any], history: int
    ) -> None:
        super().__init__()
        if history < 1:
            raise LatentpilotError(f"history counts the current frame, so it must be 1 or more, not {history}.")
        self.schema, self.history, self._action_space = schema, history, action_space
        self._goals = GOALS if schema.goals else ()
        self.encoders: dict[str, Encoder] = {}
        for key in schema.cameras:
            # Latents of two encoders cannot be compared, so one serves both goals.
            encoder = encoders[ACHIEVED if key in self._goals else key]
            self.encoders[key] = next((other for other in self.encoders.values() if _same(other, encoder)), encoder)
        self._registered = nn.ModuleList(dict.fromkeys(self.encoders.values()))
        self._served = [[key for key, own in self.encoders.items() if own is each] for each in self._registered]
        self.watched = [key for key in schema.cameras if key not in self._goals] or [
            *schema.cameras.keys() & {ACHIEVED}
        ]
        self._action = Numbers(action_space)
        self.numbers = {key: Numbers.of(sensor) for key, sensor in schema.sensors.items()}
        self._sensors = nn.ModuleList(self.numbers.values())
        motion = [value for key in self.watched for value in self.encoders[key].info.statistics.motion]
        self.register_buffer("motion", torch.tensor(motion))
        self.action_shape = action_space.shape or ()
        sizes = {key: e.latent_dim for key, e in self.encoders.items()} | {k: n.size for k, n in self.numbers.items()}
        self.goal_size = sizes[ACHIEVED] if schema.goals else 0
        sources = ["image"] * len(motion) * history + ["action"] * self._action.size * (history > 1)
        sources += ["sensor"] * sum(sizes[key] for key in self.numbers if key not in self._goals)
        sources += ["image" if ACHIEVED in schema.cameras else "sensor"] * (2 + schema.goal_gap) * self.goal_size
        self.from_images, self.from_action = (torch.from_numpy(np.equal(sources, name)) for name in ("image", "action"))
        self.size = len(sources)
        # Now, so that no step has to wait for it.
        for encoder in self.encoders.values():
            onnx_encoder(encoder)

    def with_encoders(self, encoders: Mapping[str, Encoder]) -> "PolicyInput":
        return PolicyInput(self.schema, encoders, self._action_space, self.history)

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
        return self.combine(self.see(observation), last_action, state, reset)

    def shrink(self, observation: Observation) -> dict[str, Tensor]:
        """`tensors`, with frames cropped and resized as their encoders see them, and each sensor as a row."""
        parts = self.tensors(observation)
        frames = {key: encoder.prepare.shrink(parts[key]) for key, encoder in self.encoders.items()}
        return frames | {key: parts[key].reshape(len(parts[key]), -1) for key in self.numbers}

    def see(self, observation: Mapping[str, Tensor], shrunk: bool = False) -> dict[str, Tensor]:
        """Each part as rows of numbers. Cameras that share an encoder go through it in one batch."""
        seen = {key: numbers(observation[key]) for key, numbers in self.numbers.items()}
        for keys in self._served:
            encoder = self.encoders[keys[0]]
            frames = torch.cat([observation[key] for key in keys]) if len(keys) > 1 else observation[keys[0]]
            latents = (onnx_encoder(encoder) if shrunk else encoder)(frames).cpu()
            seen |= zip(keys, latents.chunk(len(keys)) if len(keys) > 1 else [latents], strict=True)
        return seen

    def latent(self, seen: Mapping[str, Tensor]) -> Tensor:
        """The latents that have a history."""
        return torch.cat([seen[key] for key in self.watched] or [next(iter(seen.values()))[:, :0]], 1)

    def changes(self, recent: Tensor) -> Tensor:
        """From latents (n, history, latent_dim), newest first, to the part of the input that follows the newest."""
        # asinh keeps usual changes as they are, and tames a keypoint's jump to another object.
        return torch.asinh((recent[:, :-1] - recent[:, 1:]) / self.motion).flatten(1)

    def combine(
        self, seen: Mapping[str, Tensor], last_action: Tensor, state: Tensor, reset: Tensor
    ) -> tuple[Tensor, Tensor]:
        latent = self.latent(seen)
        parts = [latent]
        if self.history > 1:
            fresh, now = reset[:, None], latent[:, None]
            recent = torch.cat([now, torch.where(fresh[..., None], now, state)], 1)
            parts.append(self.changes(recent))
            parts.append(torch.where(fresh, 0, self._action(last_action)))
            state = recent[:, :-1]
        for key in self.numbers:
            if key not in self._goals:
                # A standardised sensor may later go far beyond what random play showed.
                parts.append(seen[key] if self.schema.sensors[key].std is None else torch.asinh(seen[key]))
        if self.schema.goal_gap:
            parts.append(goal_gap(seen[ACHIEVED], seen[DESIRED]))
        return torch.cat([*parts, *(seen[key] for key in self._goals)], 1), state

    @torch.inference_mode()
    def advance(
        self, observation: Observation, last_action: NDArray[Any], state: Tensor, reset: NDArray[np.bool_]
    ) -> tuple[Tensor, Tensor]:
        """`forward`, for NumPy batches."""
        seen = self.see(self.shrink(observation), shrunk=True)
        return self.combine(seen, as_tensor(last_action), state, torch.from_numpy(reset))
