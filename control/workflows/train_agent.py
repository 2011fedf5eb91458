"""`latentpilot train-agent`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...ae.device import pick_device, torch_threads
from ...ae.outside.standardise import standardise
from ...ae.store import Encoders, encoders_for, first_encoder
from ...data.budget import Budget, stop_gently, stop_requested
from ...data.cores import keep_freed_memory, usable_cores
from ...data.envs.checks import check_start
from ...data.envs.pool import EnvPool
from ...data.files import OutputFolder, PathLike
from ..agent_files import AGENT_FILES, CURVE
from ..learning.session import Session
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
    interrupted: bool


def agent_budget(settings: AgentSettings) -> Budget:
    return Budget.of(settings.steps, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))


def resolve_for(
    encoder: Encoders, env: str, config: PathLike | None, overrides: Overrides | None, **flags: Any
) -> Settings:
    """Resolve with the presets for this kind of encoder, and the recipe that its frames were recorded with."""
    first = first_encoder(encoder)
    return resolve_after(first.info.recipe, env, config, overrides, encoder=first.label, **flags)


@stop_gently()
def train_agent(
    env: str,
    encoder: Encoders,
    out: PathLike,
    *,
    algo: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> TrainedAgent:
    """Train an agent on a frozen encoder's latents. With neither `steps` nor `minutes`, it takes five minutes."""
    flags = {"algo": algo, "steps": steps, "minutes": minutes}
    chosen = resolve_for(encoder, env, config, settings, agent=flags)
    budget, output = agent_budget(chosen.agent), OutputFolder(out, AGENT_FILES, force)
    with EnvPool(chosen.env, chosen.workers) as pool:
        if chosen.checks:
            check_start(pool, seed)
        checked = pool.env_steps
        budget.steps = max(1, budget.steps - checked)
        trained = train_on(pool, encoder, output, chosen, budget, seed, device)[0]
    return replace(trained, env_steps=checked + trained.env_steps)


def train_on(
    pool: EnvPool,
    encoder: Encoders,
    output: OutputFolder,
    settings: Settings,
    budget: Budget,
    seed: int,
    device: str,
    later_evaluations: int = 0,
) -> tuple[TrainedAgent, int]:
    """Train in a borrowed pool. Also returns how many episodes each later evaluation has time for."""
    encoders = encoders_for(pool.schema.cameras, encoder, pool.recipe.id)
    steps_before = pool.env_steps
    keep_freed_memory()
    encoders = standardise(encoders, pool, seed, budget)
    measuring = pool.env_steps - steps_before
    budget.steps = max(1, budget.steps - measuring)
    # The workers have a core each, where there are that many; the learner gets what is left.
    with output, torch_threads(min(_MOST_THREADS, max(1, usable_cores() - len(pool)))):
        session = Session(pool, encoders, settings, output.path, budget, seed, pick_device(device), later_evaluations)
        session.train()
    steps = measuring + session.env.env_steps
    eval_steps = pool.env_steps - steps_before - steps
    trained = TrainedAgent(
        output.path, output.path / CURVE, session.kept_return, steps, eval_steps, budget.elapsed, stop_requested()
    )
    return trained, session.episodes_per_evaluation()
