"""One run of a sweep, on whichever node it is given to. Runs share the datasets and encoders that they can."""

import copy
import csv
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray

from ...ae.training.train import train_encoder
from ...data.dataset.record import record
from ...data.envs.player import success_rate
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.schema import Observation
from ...data.system.budget import Budget
from ...data.system.locks import in_use
from ..agent.play import Playable, play
from ..agent.store import PROGRESS, load_agent
from ..config.settings import Settings
from ..stages import AgentStage, agent_budget, charge, collect_share, origin_of
from ..training.agent_trainer import Interim
from ..training.train import Origin
from .pixels import PixelAgent
from .plan import OUTCOME, Cost, Job, Outcome, Plan, digest, in_turn, read, write

# The first seeds of the episodes that rank trials, and of those that the table reports. Training uses 2**30 and up.
_TRIAL_EPISODES, _TABLE_EPISODES = 100_000, 200_000


def run_job(plan: Plan, job: Job, work: Path, device: str, interim: Interim) -> Outcome:
    """Carry on from whatever is in the job's folder. `interim` hears what was scored before too, and may raise."""
    folder = job.folder(work)
    with in_turn(folder):
        outcome = read(folder / OUTCOME, Outcome) or write(folder / OUTCOME, Outcome(job, time.time()))
        for stage, score in list(outcome.interim.items()):
            interim(stage, score)
        if outcome.mean_return is not None:
            return outcome

        def note(stage: int, score: float) -> None:
            outcome.interim[stage] = score
            write(folder / OUTCOME, outcome)
            interim(stage, score)

        try:
            return write(folder / OUTCOME, replace(outcome, **_score(plan, job, work, device, note), error=None))
        except LatentpilotError as error:
            return write(folder / OUTCOME, replace(outcome, error=str(error).splitlines()[0]))


def _score(plan: Plan, job: Job, work: Path, device: str, interim: Interim) -> dict[str, Any]:
    settings, folder = plan.settings_with(job.changes), job.folder(work)
    budget, cost = agent_budget(settings.agent), {}
    with EnvPool(settings.env, settings.workers, blind=job.arm == "state") as pool:
        if job.arm == "random":
            player = _RandomPlay(pool.actions.space, itertools.count(job.seed << 32))
        elif job.arm == "pixels":
            player = PixelAgent(pool, settings, folder, budget, job.seed, device)
            player.train()
            cost = {"env_steps": player.collector.steps, "seconds": budget.elapsed, "curve": _curve(folder, 0)}
        else:
            player, cost = _train(pool, plan, job, settings, work, budget, device, interim)
        first = _TRIAL_EPISODES if job.trial else _TABLE_EPISODES
        episodes = play(pool, player, range(first, first + plan.episodes), Budget())
    return cost | {"mean_return": fmean(each.total_reward for each in episodes), "success_rate": success_rate(episodes)}


def _train(
    pool: EnvPool, plan: Plan, job: Job, settings: Settings, work: Path, budget: Budget, device: str, interim: Interim
) -> tuple[Playable, dict[str, Any]]:
    given, source = plan.encoder or {}, nullcontext((plan.encoder or {}, None, 0))
    if job.arm == "latent" and not plan.encoder:
        given, source = None, _shared_encoder(pool, settings, plan.dataset, job.seed, device, budget, work / "shared")
    with AgentStage(job.folder(work) / "agent", force=False, resume=True, demos=plan.demos) as stage:
        # The sweep has tried the env already.
        stage.check(pool, given, replace(settings, checks=False), None, budget, job.seed)
        with source as (encoder, origin, steps):
            more = {"interim": interim, "origin": origin}
            trained, _ = stage.train(pool, encoder, settings, budget, steps, job.seed, device, **more)
    cost = {"env_steps": trained.env_steps, "seconds": trained.seconds, "curve": _curve(trained.agent, steps)}
    return load_agent(trained.agent), cost


@contextmanager
def _shared_encoder(
    pool: EnvPool, settings: Settings, dataset: str | None, seed: int, device: str, budget: Budget, shared: Path
) -> Iterator[tuple[Path, Origin, int]]:
    """The encoder that `run` would train, its origin, and the env steps of its frames. `budget` pays for their time."""
    frames, steps = Path(dataset or ""), 0
    if dataset is None:
        count, seconds = collect_share(settings, budget)
        frames = shared / f"dataset-{digest([settings.env, len(pool), count, seconds, seed])}" / "dataset"
        steps = _once(
            frames.parent, budget, lambda: record(pool, frames, count, seconds=seconds, seed=seed, force=True).env_steps
        )
    source = dataset or frames.parent.name
    encoder = shared / f"encoder-{digest([source, settings.ae, settings.run, seed])}" / "encoder.safetensors"

    with open_frames(frames) as opened, in_use(*opened.folders):
        origin = origin_of(opened, dataset is None, settings, budget)

        def train() -> int:
            train_encoder(opened, encoder, origin.ae, seed=seed, device=device, force=True)
            return 0

        _once(encoder.parent, budget, train)
        yield encoder, origin, steps


def _once(folder: Path, budget: Budget, make: Callable[[], int]) -> int:
    """`make` returns its env steps. A run pays what the making took, however long it waited itself."""
    before = budget.elapsed
    with in_turn(folder):
        if (cost := read(folder / "cost.json", Cost)) is None:
            charge(budget, before, 0.0)
            cost = write(folder / "cost.json", Cost(make(), budget.elapsed - before))
    charge(budget, before, cost.seconds)
    return cost.env_steps


def _curve(folder: Path, earlier_steps: int) -> tuple[tuple[int, float], ...]:
    rows = csv.DictReader((folder / PROGRESS).read_text().splitlines())
    points = ((row["time/env_steps"], row.get("rollout/ep_rew_mean")) for row in rows)
    return tuple((earlier_steps + int(steps), float(value)) for steps, value in points if value)


class _RandomPlay:
    """Each decision is drawn evenly from those that an agent has. Each episode takes the next of `seeds`."""

    def __init__(self, space: spaces.Space[Any], seeds: Iterator[int]) -> None:
        self._space, self._seeds = copy.deepcopy(space), seeds

    def pilots(self, pool: EnvPool) -> list["_RandomPlay"]:
        return [_RandomPlay(self._space, self._seeds) for _ in range(len(pool))]

    def reset(self) -> None:
        self._space.seed(next(self._seeds))

    def act(self, observation: Observation) -> NDArray[Any]:
        return np.asarray(self._space.sample())
