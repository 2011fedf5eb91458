"""Runs an exported model beside what it was made from, on real observations, and refuses it if they differ."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ae.encoder import Encoder
from ...ae.outside.onnx_graph import open_session
from ...data.checks.trial import Moment
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool, env_seeds
from ...data.errors import LatentpilotError
from ...data.schema import Observation, Schema
from ...data.spec import FrameSpec
from ..agent.agent import Agent, Pilot
from ..agent.drift import DriftDetector

# In the env's units, or as a share of half the range where that is wider than -1..1.
ACTION_TOLERANCE = 1e-4
# Of a latent or a drift score, or of its size where that is above 1.
_TOLERANCE = 1e-3
# Two classes whose scores are this close may swap places through rounding alone.
_TIE = 1e-5
SAMPLES = 300
# No more come from one episode, so that several starts are among them.
_STRETCH = 100


class Parity(NamedTuple):
    """The largest difference in an action or a latent, over this many steps."""

    error: float
    steps: int


class _Model:
    def __init__(self, model: bytes, schema: Schema, drift_detector: DriftDetector | None, name: str) -> None:
        self._session, self._schema = open_session(model, name), schema
        self._drift_detector, self._name = drift_detector, name
        self.inputs = self._session.get_inputs()

    def feed(self, observation: Observation) -> Observation:
        frames = {key: as_given(spec, observation[key]) for key, spec in self._schema.cameras.items()}
        return frames | {key: np.ravel(observation[key]).astype(s.dtype) for key, s in self._schema.sensors.items()}

    def run(self, feed: Observation) -> list[NDArray[Any]]:
        """The outputs, of which the drift has been checked."""
        outputs = self._session.run(None, feed)
        if self._drift_detector:
            drift = self._drift_detector.score(self._schema, feed)
            self.compare("drift", outputs[-1], drift, _TOLERANCE * max(1, drift))
        return outputs

    def compare(self, what: str, ours: Any, expected: Any, allowed: Any) -> float:
        errors = np.abs(np.ravel(ours).astype(float) - np.ravel(expected))
        if not (errors <= allowed).all():
            raise LatentpilotError(
                f"{self._name} was not exported: as ONNX its {what} differs by {errors.max():.2g}, and "
                f"{np.max(allowed):.2g} is allowed. Its inputs may hold NaN, or its network may be random."
            )
        return float(errors.max())


def _tied(agent: Agent, memory: NDArray[Any]) -> bool:
    if agent.interface.actions.classes:
        return agent.margin() < _TIE
    return np.allclose(memory[1 : 1 + len(agent.choice)], agent.choice, 0, _TIE)


def check_agent(serialised: bytes, agent: Agent, moments: Iterable[Moment], name: str) -> Parity:
    """Both keep their own memory throughout each episode."""
    schema, actions = agent.interface.schema, agent.interface.actions
    model, errors = _Model(serialised, schema, agent.drift_detector, name), []
    allowed = ACTION_TOLERANCE * np.maximum(1, np.subtract(actions.high, actions.low) / 2)
    blank = memory = np.zeros(model.inputs[-1].shape, np.float32)
    fresh = True
    for moment in moments:
        feed, fresh = model.feed(moment.observation), fresh or moment.first
        if fresh:
            agent.reset()
            memory = blank
        # After an episode's lone first step, decisions and the steps that repeat them see different frames.
        for _ in range(1 if fresh else agent.interface.recipe.repeat):
            action, memory, *_ = model.run(feed | {model.inputs[-1].name: memory})
            agent.act(feed, frame=feed.get(schema.render_key or ""))
            expected = actions.to_env(agent.choice)
            # Where a whole number is about to tip over, rounding alone may decide.
            if fresh := bool(np.ravel(action != expected)[actions.whole].any()) and _tied(agent, memory):
                break
            errors.append(model.compare("action", action, expected, allowed))
    agent.reset()
    if not errors:
        raise LatentpilotError(f"{name} was not exported: its policy scores its actions alike. Train it for longer.")
    return Parity(max(errors), len(errors))


def check_encoders(
    serialised: bytes,
    schema: Schema,
    encoders: Mapping[str, Encoder],
    drift_detector: DriftDetector | None,
    moments: Iterable[Moment],
    name: str,
) -> Parity:
    model, errors = _Model(serialised, schema, drift_detector, name), []
    for moment in moments:
        feed = model.feed(moment.observation)
        frames = {key: spec.channels_last(feed[key][None]) for key, spec in schema.cameras.items()}
        expected = np.concatenate([encoders[key].encode(frames[key])[0] for key in frames])
        errors.append(model.compare("latent", model.run(feed)[0], expected, _TOLERANCE * max(1, abs(expected).max())))
    return Parity(max(errors), len(errors))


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
