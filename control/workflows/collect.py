"""`latentpilot collect`."""

from ...data.budget import stop_gently
from ...data.collect import Collected, record
from ...data.dataset import Dataset, is_dataset
from ...data.envs.checks import check_start
from ...data.envs.pool import EnvPool
from ...data.files import OutputFolder, PathLike
from ...data.shard import DATASET_FILES
from ..resolve import Overrides, resolve, resolve_after


@stop_gently()
def collect(
    env: str,
    out: PathLike,
    *,
    frames: int | None = None,
    agent: PathLike | None = None,
    append: bool = False,
    seed: int = 0,
    device: str = "cpu",
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Collected:
    """Record frames from `env`, exploring at random or playing `agent`."""
    flags, player = {"frames": frames}, None
    # A recording that was killed before its first shard left nothing to append to.
    append = append and is_dataset(out)
    if not append:
        OutputFolder(out, DATASET_FILES, force)
    if agent is not None:
        # Random collection never pays for importing torch.
        from ..agent_files import load_agent

        player = load_agent(agent, device)
        chosen = resolve(env, config, settings, player.interface.recipe, collect=flags)
    else:
        chosen = resolve_after(Dataset(out).recipe if append else None, env, config, settings, collect=flags)
    with EnvPool(chosen.env, chosen.workers) as pool:
        actors = player.pilots(pool) if player else None
        if chosen.checks:
            check_start(pool, seed)
        return record(pool, out, chosen.collect.frames, actors=actors, seed=seed, append=append, force=force)
