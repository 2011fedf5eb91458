"""Trains an agent in a borrowed pool."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...ae.device import pick_device, torch_threads
from ...ae.outside.standardise import standardise
from ...ae.snapshot import load_snapshot
from ...ae.store import Encoders, encoders_for
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget, stop_requested
from ...data.system.files import PathLike, as_paths
from ...data.system.resources import keep_freed_memory, usable_cores
from ..agent.store import CHECKPOINT, CURVE, Header
from ..config.settings import Algo, Settings
from ..learning.algorithms import choose_algorithm
from ..learning.readiness import check_goals, identity
from ..learning.rounds import Origin
from ..learning.session import Interim, Session, TimeSplit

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


def check_training(pool: EnvPool, settings: Settings, demos: bool, resumed: Path | None = None) -> Algo:
    """Refuse what cannot be trained, or carried on from the checkpoint in `resumed`. Nothing is written."""
    algo = choose_algorithm(settings, pool.actions, demos)
    check_goals(pool, settings)
    if resumed and (resumed / CHECKPOINT).exists():
        saved = load_snapshot(resumed / CHECKPOINT)["identity"]
        algo = settings.agent.algo or saved["algorithm"]
        for name, value in identity(pool, settings, algo).items():
            if saved.get(name, value) != value:
                was = f" ({saved[name]}, not {value})" if isinstance(value, str | int | float) else ""
                raise LatentpilotError(
                    f"{resumed} was trained with another {name}{was}. Resume with the same one, or start again."
                )
    return algo


def train_on(
    pool: EnvPool,
    encoder: Encoders,
    folder: Path,
    settings: Settings,
    budget: Budget,
    seed: int,
    device: str,
    demos: PathLike | Sequence[PathLike] | None = None,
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
        with open_frames(*as_paths(demos)) if demos and not earlier else nullcontext() as recorded:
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
