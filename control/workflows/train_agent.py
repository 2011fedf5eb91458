"""`latentpilot train-agent`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...ae.store import Encoders, first_encoder
from ...data.checks.examine import check_start
from ...data.envs.pool import EnvPool
from ...data.system.budget import stop_gently
from ...data.system.files import OutputFolder, PathLike, current
from ..agent.store import AGENT_FILES, CURVE, resumable
from ..config.resolve import Overrides, resolve_after
from ..config.settings import Settings
from ..config.stage_budget import agent_budget
from ..training.train import TrainedAgent, train_on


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
