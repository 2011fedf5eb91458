"""`latentpilot train-agent`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...ae.store import Encoders, first_encoder
from ...data.envs.pool import EnvPool
from ...data.system.budget import stop_gently
from ...data.system.files import PathLike
from ..config.resolve import Overrides, resolve_after
from ..config.settings import Settings
from ..stages import AgentStage, Sources, agent_budget
from ..training.train import TrainedAgent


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
    demos: Sources = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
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
    stage = AgentStage(out, force, resume, demos)
    chosen = resolve_for(encoder, env, config, settings, stage.earlier and stage.earlier.settings, agent=flags)
    budget = agent_budget(chosen.agent)
    with EnvPool(chosen.env, chosen.workers) as pool:
        encoder = stage.check(pool, encoder, chosen, settings, budget, seed) or encoder
        checked = pool.env_steps
        budget.steps = max(1, budget.steps - checked)
        trained, _ = stage.train(pool, encoder, chosen, budget, seed or 0, device)
    return replace(trained, env_steps=checked + trained.env_steps)
