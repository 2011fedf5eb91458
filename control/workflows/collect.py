"""`latentpilot collect`."""

from functools import partial
from typing import TYPE_CHECKING

from ...data.checks.examine import check_start
from ...data.dataset.reader import Dataset, is_dataset
from ...data.dataset.record import Collected, record, record_with
from ...data.dataset.shard import DATASET_FILES
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.realtime.limit import check_realtime, need_home
from ...data.system.budget import Budget, stop_gently
from ...data.system.files import PathLike
from ...data.system.folders import OutputFolder
from ...data.system.resources import exploring_workers
from ..config.resolve import Overrides, resolve, resolve_after
from ..sweeping.cluster import cluster, fill_from_nodes

if TYPE_CHECKING:
    from ...ae.encoder import Encoder
    from ...ae.store import Encoders


@stop_gently()
def collect(
    env: str,
    out: PathLike,
    *,
    frames: int | None = None,
    agent: PathLike | None = None,
    teleop: bool = False,
    encoder: "Encoders | None" = None,
    append: bool = False,
    address: str | None = None,
    seed: int = 0,
    device: str = "cpu",
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Collected:
    """Record frames from `env`, exploring at random or playing `agent`.

    With `teleop`, a person drives in real time, and sees each frame as `encoder` rebuilds it.
    With `address`, every node of that Ray cluster records a share.
    """
    if teleop and agent is not None:
        raise LatentpilotError("Only one can drive. Give one of --teleop and --agent.")
    if append and force:
        raise LatentpilotError("--append adds to a dataset, and --force replaces it. Give one of them.")
    if encoder is not None and not teleop:
        raise LatentpilotError("collect takes an --encoder only to show its reconstruction with --teleop.")
    if teleop and not (settings or {}).get("env.realtime"):
        settings = {**(settings or {}), "env.realtime": True}
    flags, player = {"frames": frames}, None
    # A recording that was killed before its first shard left nothing to append to.
    append = append and is_dataset(out)
    if not append:
        OutputFolder(out, DATASET_FILES, force)
    if agent is not None:
        # Random collection never pays for importing torch.
        from ..agent.store import load_agent

        player = load_agent(agent, device)
        chosen = resolve(env, config, settings, player.interface.recipe, collect=flags)
    else:
        chosen = resolve_after(Dataset(out).recipe if append else None, env, config, settings, collect=flags)
    fill = partial(record, out=out, frames=chosen.collect.frames, seed=seed, append=append, force=force)
    if address is not None and chosen.env.realtime:
        raise LatentpilotError("A real env cannot be copied over a cluster. Leave out --address.")
    if teleop:
        from ..realtime.teleop import Teleop, display

        check_realtime(chosen.env)
        need_home(chosen.env, "--teleop")
        # There is no start-up check, as nothing may move until a key is pressed.
        with display(), EnvPool(chosen.env) as pool:
            person = Teleop(pool, _encoders(pool, encoder))
            return fill(pool, actors=[person], until=person.closed)
    workers = chosen.workers or (None if player else exploring_workers())
    with EnvPool(chosen.env, 1 if address else workers) as pool:
        actors = player.pilots(pool) if player else None
        if chosen.checks:
            check_start(pool, seed)
        if address is None:
            return fill(pool, actors=actors)
        with cluster(address):
            collectors = partial(fill_from_nodes, chosen, agent, device)
            return record_with(collectors, pool, out, Budget(chosen.collect.frames), seed, append, force)


def _encoders(pool: EnvPool, given: "Encoders | None") -> dict[str, "Encoder"]:
    if given is None:
        return {}
    from ...ae.store import encoders_for

    return encoders_for(pool.schema.cameras, given, pool.recipe.id)
