"""`latentpilot train-agent`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ...ae.device import pick_device, torch_threads
from ...ae.outside.standardise import standardise
from ...ae.store import Encoders, encoders_for, first_encoder
from ...data.budget import Budget, stop_gently, stop_requested
from ...data.cores import keep_freed_memory, usable_cores
from ...data.envs.checks import check_start
from ...data.envs.guard import Timing
from ...data.envs.pool import EnvPool
from ...data.files import OutputFolder, PathLike, current
from ...data.importers.opening import open_frames
from ..agent_files import AGENT_FILES, CURVE, Header, resumable
from ..learning.rounds import Origin
from ..learning.session import Interim, Session, TimeSplit
from ..resolve import Overrides, resolve_after
from ..settings import AgentSettings, Settings

_DEFAULT_MINUTES = 5.0
# Small networks gain nothing from more.
_MOST_THREADS = 4


@dataclass(frozen=True)
class TrainedAgent:
    """`best_return` is from the episodes that chose the agent, whose `eval_steps` are not among `env_steps`."""

    agent: Path
    curve: Path
    best_return: float | None
    env_steps: int
    eval_steps: int
    seconds: float
    time_split: TimeSplit
    interrupted: bool
    timing: Timing | None = None
    rounds: int = 1


def agent_budget(settings: AgentSettings) -> Budget:
    return Budget.of(settings.steps, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))


def resolve_for(
    encoder: Encoders,
    env: str,
    config: PathLike | None,
    overrides: Overrides | None,
    earlier: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Settings:
    """Resolve with the presets for this kind of encoder, and the recipe that its frames were recorded with."""
    first = first_encoder(encoder)
    return resolve_after(first.info.recipe, env, config, overrides, earlier, encoder=first.label, **flags)


@stop_gently()
def train_agent(
    env: str,
    encoder: Encoders,
    out: PathLike,
    *,
    algo: str | None = None,
    her: bool | None = None,
    demos: PathLike | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    resume: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> TrainedAgent:
    """Train an agent on a frozen encoder's latents. With neither `steps` nor `minutes`, it takes five minutes.

    `resume` carries on from the last checkpoint with its settings, and the budget counts what was spent before it.
    """
    flags = {"algo": algo, "her": her, "steps": steps, "minutes": minutes}
    output = OutputFolder(out, AGENT_FILES, force, resume)
    earlier = resumable(current(output.path)) if resume else None
    chosen = resolve_for(encoder, env, config, settings, earlier and earlier.settings, agent=flags)
    budget = agent_budget(chosen.agent)
    with output, EnvPool(chosen.env, chosen.workers) as pool:
        if chosen.checks:
            check_start(pool, seed)
        checked = pool.env_steps
        budget.steps = max(1, budget.steps - checked)
        trained = train_on(pool, encoder, output.path, chosen, budget, seed, device, demos, earlier)[0]
    return replace(trained, agent=output.path, curve=output.path / CURVE, env_steps=checked + trained.env_steps)


def train_on(
    pool: EnvPool,
    encoder: Encoders,
    folder: Path,
    settings: Settings,
    budget: Budget,
    seed: int,
    device: str,
    demos: PathLike | None = None,
    earlier: Header | None = None,
    later_evaluations: int = 0,
    interim: Interim | None = None,
    origin: Origin | None = None,
) -> tuple[TrainedAgent, int]:
    """Train in a borrowed pool. Also returns how many episodes each later evaluation has time for."""
    encoders = encoders_for(pool.schema.cameras, encoder, pool.recipe.id)
    # A resumed replay has a column for each worker, however many cores there are then.
    settings = msgspec.structs.replace(settings, workers=len(pool))
    keep_freed_memory()
    before = pool.env_steps
    encoders = encoders if earlier else standardise(encoders, pool, seed, budget)
    measuring = pool.env_steps - before
    budget.steps = max(1, budget.steps - measuring)
    # The workers have a core each, where there are that many; the learner gets what is left.
    with torch_threads(min(_MOST_THREADS, max(1, usable_cores() - len(pool)))):
        with open_frames(demos) if demos is not None and not earlier else nullcontext() as recorded:
            session = Session(
                pool,
                encoders,
                settings,
                folder,
                budget,
                seed,
                pick_device(device),
                later_evaluations,
                recorded,
                earlier,
                origin,
            )
        others = pool.env_steps - session.env.env_steps
        split = session.train(interim)
    steps = measuring + session.env.env_steps
    eval_steps = pool.env_steps - session.env.env_steps - others
    trained = TrainedAgent(
        folder,
        folder / CURVE,
        session.kept_return,
        steps,
        eval_steps,
        budget.elapsed,
        split,
        stop_requested(),
        pool.timing,
        session.rounds.number,
    )
    return trained, session.pace.episodes_per_evaluation()
