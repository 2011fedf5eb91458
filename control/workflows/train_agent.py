"""`latentpilot train-agent`."""

from ...ae.store import Encoders
from ...data.envs.pool import EnvPool
from ...data.system.budget import stop_gently
from ...data.system.files import PathLike
from ..config.resolve import Overrides
from ..resume import Sources
from ..stages import AgentStage, agent_budget, resolve_for
from ..training.train import TrainedAgent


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
    with stage, EnvPool(chosen.env, chosen.workers) as pool:
        encoder = stage.check(pool, encoder, chosen, settings, budget, seed) or encoder
        return stage.train(pool, encoder, chosen, budget, pool.env_steps, seed or 0, device)[0]
