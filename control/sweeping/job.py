"""One run of a sweep, on whichever node it is given to."""

import copy
import csv
import itertools
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray

from ...data.envs.player import success_rate
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.schema import Observation
from ...data.system.budget import Budget
from ...data.system.files import OutputFolder
from ..agent.play import Playable, play
from ..agent.store import AGENT_FILES, PROGRESS, load_agent, resumable
from ..config.settings import Settings
from ..stages import agent_budget
from ..training.agent_trainer import Interim
from ..training.train import train_on
from .pixels import PixelAgent
from .plan import OUTCOME, Job, Outcome, Plan, in_turn, read, write
from .sharing import shared_encoder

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
    budget, player, cost = agent_budget(settings.agent), _Uniform(job.seed), {}
    with EnvPool(settings.env, settings.workers, blind=job.arm == "state") as pool:
        if job.arm == "pixels":
            player = PixelAgent(pool, settings, folder, budget, job.seed, device)
            player.train()
            cost = {"env_steps": player.collector.steps, "seconds": budget.elapsed, "curve": _curve(folder, 0)}
        elif job.arm != "random":
            player, cost = _train(pool, plan, job, settings, work, budget, device, interim)
        first = _TRIAL_EPISODES if job.trial else _TABLE_EPISODES
        episodes = play(pool, player, range(first, first + plan.episodes), Budget())
    return cost | {"mean_return": fmean(each.total_reward for each in episodes), "success_rate": success_rate(episodes)}


def _train(
    pool: EnvPool, plan: Plan, job: Job, settings: Settings, work: Path, budget: Budget, device: str, interim: Interim
) -> tuple[Playable, dict[str, Any]]:
    source = nullcontext((plan.encoder or {}, None, 0))
    if job.arm == "latent" and not plan.encoder:
        source = shared_encoder(pool, settings, plan.dataset, job.seed, device, budget, work / "shared")
    with (
        source as (encoder, origin, steps),
        OutputFolder(job.folder(work) / "agent", AGENT_FILES, force=False, resume=True) as output,
    ):
        seconds = budget.elapsed
        rest = Budget(settings.agent.steps and max(1, settings.agent.steps - steps), budget.seconds_left)
        earlier = resumable(output.path)
        trained, _ = train_on(
            pool,
            encoder,
            output.path,
            settings,
            rest,
            job.seed,
            device,
            plan.demos,
            earlier,
            interim=interim,
            origin=origin,
        )
    cost = {"env_steps": steps + trained.env_steps, "seconds": seconds + trained.seconds}
    return load_agent(output.path), cost | {"curve": _curve(output.path, steps)}


def _curve(folder: Path, earlier_steps: int) -> tuple[tuple[int, float], ...]:
    rows = csv.DictReader((folder / PROGRESS).read_text().splitlines())
    points = ((row["time/env_steps"], row.get("rollout/ep_rew_mean")) for row in rows)
    return tuple((earlier_steps + int(steps), float(value)) for steps, value in points if value)


class _Uniform:
    """Random play: each decision is drawn evenly from those that an agent has."""

    def __init__(self, seed: int) -> None:
        self._seeds = itertools.count(seed << 32)

    def pilots(self, pool: EnvPool) -> list["_Dice"]:
        return [_Dice(pool.actions.space, self._seeds) for _ in range(len(pool))]


class _Dice:
    def __init__(self, space: spaces.Space[Any], seeds: Iterator[int]) -> None:
        self._space, self._seeds = copy.deepcopy(space), seeds

    def reset(self) -> None:
        self._space.seed(next(self._seeds))

    def act(self, observation: Observation) -> NDArray[Any]:
        return np.asarray(self._space.sample())
