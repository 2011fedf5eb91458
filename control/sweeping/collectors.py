"""Recording on every node of a Ray cluster, into one folder."""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from ...data.dataset.reader import Dataset, is_dataset
from ...data.dataset.record import Tally, fill
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import PathLike
from ...data.system.progress import Progress, say
from ...data.system.resources import exploring_workers
from ..config.settings import Settings
from .cluster import check_shared, need, nodes, start_on, work_in

_MOST_ROUNDS = 4


def fill_from_nodes(
    settings: Settings, agent: PathLike | None, device: str, folder: Path, budget: Budget, seed: int
) -> Tally:
    """Nodes record shares in step with their CPUs. What a lost one had not committed is shared out again."""
    check_shared(folder)
    before, reported, numbers = _held(folder), np.zeros(3, int), itertools.count(1)
    frames = episodes = 0
    for _ in range(_MOST_ROUNDS):
        alive = nodes()
        ends = np.cumsum([node.cpus for node in alive]) * (int(budget.steps) - frames) // sum(n.cpus for n in alive)
        common = settings, agent, device, os.getcwd(), folder.resolve()
        tasks = [
            # The seeds' low bits are the user's, and the middle ones tell appended recordings apart.
            start_on(node, node.cpus, _collect, *common, share, seed + (next(numbers) << 80))
            for node, share in zip(alive, np.diff(ends, prepend=0).tolist(), strict=True)
            if share
        ]
        reported += _gather(tasks)
        frames, episodes = (_held(folder) - before).tolist()
        if frames >= budget.steps or stop_requested():
            return Tally(frames, episodes, int(reported[2] + (frames - reported[0]) * settings.env.repeat))
        say(f"A collector was lost. The other nodes record its last {int(budget.steps) - frames:,} frames.")
    raise LatentpilotError(f"Collectors keep being lost. {folder} has gained {frames:,} frames; --append carries on.")


def _held(folder: Path) -> Any:
    dataset = Dataset(folder) if is_dataset(folder) else None
    return np.array([len(dataset), dataset.episodes] if dataset else [0, 0])


def _gather(tasks: list[Any]) -> Any:
    """The sum of the tallies that came back. Ctrl-C or an env's error stops every collector."""
    ray, total, count = need("ray"), np.zeros(3, int), len(tasks)
    failure, cancelled = None, False
    with Progress("collect") as progress:
        while tasks:
            if (stop_requested() or failure) and not cancelled:
                cancelled = True
                for task in tasks:
                    ray.cancel(task)
            ended, tasks = ray.wait(tasks, timeout=0.5)
            try:
                total += ray.get(ended[0]) if ended else 0
            except ray.exceptions.RayTaskError as error:
                failure = failure or (None if cancelled else error.cause)
            except ray.exceptions.RayError:
                pass
            progress.update(1 - len(tasks) / count, f"{count - len(tasks)} of {count} collectors have finished")
    if failure:
        raise failure
    return total


def _collect(
    settings: Settings, agent: PathLike | None, device: str, cwd: str, folder: Path, frames: int, seed: int
) -> Tally:
    work_in(cwd)
    with stop_gently(), EnvPool(settings.env, settings.workers or exploring_workers()) as pool:
        if agent is None:
            return fill(pool, folder, Budget(frames), seed)
        from ..agent.store import load_agent

        return fill(pool, folder, Budget(frames), seed, load_agent(agent, device).pilots(pool))
