"""Real observations on which to check a file, from an env or from a dataset."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.checks.trial import Moment
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool, env_seeds
from ...data.errors import LatentpilotError
from ...data.schema import Schema
from ...data.spec import FrameSpec
from ..agent.agent import Pilot

SAMPLES = 300
# No more come from one episode, so that several starts are among them.
_STRETCH = 100


def match_cameras(ours: Mapping[str, Any], theirs: Mapping[str, FrameSpec], source: str) -> dict[str, str]:
    """The source's name for each of our cameras. A lone camera's name does not matter."""
    if len(ours) == len(theirs) == 1:
        return dict(zip(ours, theirs, strict=True))
    if missing := [key for key in ours if key not in theirs]:
        raise LatentpilotError(f'{source} has no camera "{missing[0]}" to check with; it has {", ".join(theirs)}.')
    return {key: key for key in ours}


def played(pool: EnvPool, pilot: Pilot, seed: int) -> Iterator[Moment]:
    """The agent's own episodes."""

    def episode(seed: int) -> Iterator[Moment]:
        pilot.reset()
        pool.reset(0, seed, training=False)
        for step in range(_STRETCH):
            view, outcome, _ = pool.receive(0)
            yield Moment(view.observation, outcome.reward, step == 0)
            if outcome.episode:
                return
            pool.step(0, pilot.act(view.observation))

    return itertools.islice(itertools.chain.from_iterable(map(episode, env_seeds(seed, "check", SAMPLES))), SAMPLES)


def recorded(dataset: Dataset, schema: Schema, names: Mapping[str, str]) -> Iterator[Moment]:
    """Stretches from all over a dataset, whose cameras have these `names`."""
    sensors = {
        key: np.nan_to_num(dataset.column(f"sensors/{key}"), posinf=np.inf, neginf=-np.inf) for key in schema.sensors
    }
    for key, values in sensors.items():
        if values[0].size != np.prod(schema.sensors[key].space.shape or ()):
            raise LatentpilotError(f'"{key}" in {dataset} has another size than the one that the agent observes.')
    for part in np.array_split(np.arange(len(dataset)), min(len(dataset), SAMPLES // _STRETCH)):
        for row in part[:_STRETCH]:
            frames = {key: dataset.frames([row], name)[0] for key, name in names.items()}
            first = row == part[0] or dataset.episode[row] != dataset.episode[row - 1]
            yield Moment(frames | {key: values[row] for key, values in sensors.items()}, 0.0, bool(first))


def as_given(spec: FrameSpec, frame: NDArray[Any]) -> NDArray[Any]:
    """A copy of a frame in its source's layout, even if it comes from a dataset."""
    ordered = spec.channels_last(frame[None]).reshape([spec.shape[axis] for axis in spec.order])
    return ordered.transpose(np.argsort(spec.order)).copy()
