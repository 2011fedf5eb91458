"""`latentpilot export`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ...ae.device import torch_threads
from ...ae.encoder import Encoder
from ...ae.outside.hugging_face import PREFIX
from ...ae.store import encoders_for, load_encoders
from ...data.checks.trial import Moment, wander
from ...data.dataset.reader import Dataset
from ...data.envs.make import names_code
from ...data.envs.pool import EnvPool, env_seeds
from ...data.envs.recipe import Recipe
from ...data.errors import LatentpilotError, import_extra
from ...data.importers.opening import open_frames
from ...data.schema import IMAGE, Schema
from ...data.system.budget import Budget
from ...data.system.files import PathLike, atomic, check_file_free
from ...data.system.locks import locked
from ..agent.agent import Agent
from ..agent.store import load_agent
from ..config.resolve import CommandLine, Overrides, resolve_to_play
from ..exporting.chain import AgentStep, EncoderStep
from ..exporting.graph import build, describe
from ..exporting.parity import SAMPLES, Parity, check_agent, check_encoders, match_cameras, played, recorded

Source = Dataset | EnvPool
_NO_ENV = "--dataset without --env plays no env"


@dataclass(frozen=True)
class Exported:
    """The errors are the largest over `checked_steps`: of actions, in the env's units, or of an encoder's latents."""

    file: Path
    max_action_error: float | None
    max_latent_error: float | None
    checked_steps: int
    checked_on: list[str]
    has_drift: bool
    control_hz: float | None
    seconds: float


def export(
    agent: Agent | Encoder | PathLike,
    out: PathLike,
    *,
    env: str | None = None,
    dataset: PathLike | None = None,
    hz: float | None = None,
    seed: int = 0,
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Exported:
    """Write an agent, or an encoder alone, as one ONNX file, once that has done the same on real observations.

    They come from `env`, from `dataset` or from both; with neither, from the env where it was trained.
    `hz` is the control rate to note in the file, if it is not the env's own.
    """
    budget, out = Budget(), Path(out)
    if hz is not None and not 0 < hz < math.inf:
        raise LatentpilotError(f"--hz counts control steps a second, so it must be above 0, not {hz:g}.")
    import_extra("onnxscript", "onnx", "Exporting")
    subject = _load(agent)
    name = "The agent" if isinstance(agent, Agent) else agent.name if isinstance(agent, Encoder) else str(agent)
    stored = subject.interface.recipe if isinstance(subject, Agent) else next(iter(subject.values())).info.recipe
    env = env or (None if dataset else _stored_env(stored, name))
    if hz and not isinstance(subject, Agent):
        raise LatentpilotError("--hz would have no effect, as an encoder alone has no control rate. Leave it out.")
    if env is None and (seed or config):
        raise LatentpilotError(f"{'--seed' if seed else '--config'} would have no effect, as {_NO_ENV}. Leave it out.")
    if isinstance(settings, CommandLine):
        settings.refuse("the check plays one env, as it is", "workers", "checks")
        if isinstance(subject, Agent):
            settings.refuse("the file acts as the agent learned to", "env.repeat", "env.max_change")
        if env is None:
            settings.refuse(_NO_ENV, "env", "preset")
    check_file_free(out, force)
    with ExitStack() as stack:
        stack.enter_context(locked(out))
        sources: list[Source] = [stack.enter_context(open_frames(dataset))] if dataset else []
        if env:
            chosen = resolve_to_play(env, config, settings, stored)
            sources.append(stack.enter_context(EnvPool(chosen.env, 1)))
            stored = chosen.env
        hz = hz or (stored and stored.hz) or (sources[-1].fps if isinstance(sources[-1], EnvPool) else None)
        stack.enter_context(torch_threads(1))
        if isinstance(subject, Agent):
            model, has_drift, parity = _export_agent(subject, sources, hz, seed, name)
            errors = parity.error, None
        else:
            model, has_drift, parity = _export_encoders(subject, sources, seed, name)
            errors, hz = (None, parity.error), None
        with atomic(out) as temporary:
            temporary.write_bytes(model)
    return Exported(out, *errors, parity.steps, list(map(_name, sources)), has_drift, hz, budget.elapsed)


def _load(given: Agent | Encoder | PathLike) -> Agent | dict[str, Encoder]:
    if isinstance(given, Agent | Encoder):
        return given if isinstance(given, Agent) else {IMAGE: given}
    return load_encoders(given) if Path(given).is_file() or str(given).startswith(PREFIX) else load_agent(given)


def _stored_env(recipe: Recipe | None, name: str) -> str:
    if recipe and recipe.id and not names_code(recipe.id):
        return recipe.id
    known = f"is from {recipe.id!r}, which is code and runs only if you name it" if recipe and recipe.id else None
    raise LatentpilotError(
        f"{name} {known or 'names no env'}. The file must be checked on real frames: give --dataset or --env."
    )


def _name(source: Source) -> str:
    return str(source) if isinstance(source, Dataset) else source.recipe.id


def _export_agent(
    agent: Agent, sources: list[Source], hz: float | None, seed: int, name: str
) -> tuple[bytes, bool, Parity]:
    schema, streams = agent.interface.schema, []
    for source in sources:
        if isinstance(source, EnvPool):
            streams.append(played(source, agent.pilots(source)[0], seed))
        else:
            streams.append(_frames(source, schema, agent.policy_input.encoders, seed))
    model = build(AgentStep(agent), name, describe(schema, agent.interface, agent.has_drift, hz))
    return model, agent.has_drift, check_agent(model, agent, chain(*streams), name)


def _export_encoders(
    encoders: Mapping[str, Encoder], sources: list[Source], seed: int, name: str
) -> tuple[bytes, bool, Parity]:
    """The file takes frames as the last source gives them, which an outside encoder cannot know by itself."""
    source = sources[-1]
    cameras = source.cameras if isinstance(source, Dataset) else source.schema.cameras
    names = match_cameras(encoders, cameras, _name(source))
    schema = Schema({theirs: cameras[theirs] for theirs in names.values()}, {})
    encoders = encoders_for(schema.cameras, {names[key]: encoder for key, encoder in encoders.items()}, _name(source))
    streams, step = [_frames(source, schema, encoders, seed) for source in sources], EncoderStep(schema, encoders)
    has_drift = step.drift_detector is not None
    model = build(step, name, describe(schema, None, has_drift, None))
    return model, has_drift, check_encoders(model, schema, encoders, step.drift_detector, chain(*streams), name)


def _frames(source: Source, schema: Schema, encoders: Mapping[str, Encoder], seed: int) -> Iterator[Moment]:
    """Recorded frames, or those of random play. A source that does not fit is refused at once."""
    cameras = source.cameras if isinstance(source, Dataset) else source.schema.cameras
    names = match_cameras(schema.cameras, cameras, _name(source))
    for key, theirs in names.items():
        encoders[key].check_camera(cameras[theirs], theirs, _name(source))
    if isinstance(source, Dataset):
        return recorded(source, schema, names)
    return wander(source, env_seeds(seed, "check", 1)[0], SAMPLES)
