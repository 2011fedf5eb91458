"""Records what actors see in a pool of envs."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .budget import Budget, stop_gently, stop_requested
from .dataset import Dataset
from .envs.guard import Timing
from .envs.pool import EnvPool, env_seeds
from .envs.worker import View
from .errors import LatentpilotError
from .explore import Actor, explorer_for
from .files import OutputFolder, PathLike
from .progress import Progress
from .resources import check_disk
from .shard import DATASET_FILES, Deflater
from .writer import DatasetWriter


@dataclass(frozen=True)
class Collected:
    """`frames` and `episodes` count what this call added."""

    dataset: Path
    frames: int
    episodes: int
    env_steps: int
    seconds: float
    interrupted: bool
    timing: Timing | None = None


class Tally(NamedTuple):
    frames: int
    episodes: int
    env_steps: int


# Takes the folder, a budget whose steps are frames, and a seed.
Filler = Callable[[Path, Budget, int], Tally]


@stop_gently()
def record(
    pool: EnvPool,
    out: PathLike,
    frames: int,
    *,
    actors: Sequence[Actor] | None = None,
    seconds: float | None = None,
    seed: int = 0,
    append: bool = False,
    force: bool = False,
    until: Callable[[], bool] = bool,
) -> Collected:
    """Record `frames` frames, unless `seconds` or `until` end it. Without `actors`, one per worker, it explores."""
    filler = partial(fill, pool, actors=actors, until=until)
    return record_with(filler, pool, out, Budget(frames, seconds), seed, append, force)


def record_with(
    filler: Filler, pool: EnvPool, out: PathLike, budget: Budget, seed: int, append: bool, force: bool
) -> Collected:
    """Have `filler` write into the dataset `out`, which must suit `pool`'s env."""
    if append:
        DATASET_FILES.settle(Path(out))
        earlier = Dataset(out)
        if earlier.recipe and earlier.recipe.id != pool.recipe.id:
            raise LatentpilotError(
                f"{out} was recorded in {earlier.recipe.id}, not {pool.recipe.id}. Record into another folder; "
                "train-ae takes several."
            )
        earlier.check_cameras(pool.schema.cameras, pool.recipe.id)
        # Otherwise the same seed would record the same episodes again.
        folder, tally = Path(out), filler(Path(out), budget, seed + (len(earlier) << 32))
    else:
        with OutputFolder(out, DATASET_FILES, force) as output:
            tally = filler(output.path, budget, seed)
        folder = output.path
    return Collected(folder, *tally, budget.elapsed, stop_requested(), pool.timing)


def fill(
    pool: EnvPool,
    folder: Path,
    budget: Budget,
    seed: int,
    actors: Sequence[Actor] | None = None,
    until: Callable[[], bool] = bool,
) -> Tally:
    """Add a recording to a folder, which others may be adding to as well."""
    steps_before = pool.env_steps
    seeds = env_seeds(seed, "collect", len(pool))
    actors = actors or [explorer_for(pool.actions, pool.recipe, env_seed + 1) for env_seed in seeds]
    numbers = itertools.count()
    episodes = [next(numbers) for _ in seeds]
    # A frame is written once its reward is known.
    waiting: dict[int, tuple[View, NDArray[Any]]] = {}
    for index, env_seed in enumerate(seeds):
        actors[index].reset()
        pool.reset(index, env_seed, training=True, with_state=True)

    with (
        DatasetWriter(folder, pool.schema.cameras, pool.recipe, pool.schema, pool.actions) as writer,
        Progress("collect") as progress,
    ):

        def write(episode: int, view: View, **values: ArrayLike) -> None:
            sensors = {key: view.observation[key] for key in pool.schema.sensors} | view.state
            if writer.frames < budget.steps:
                writer.add(episode, view.observation, values | {f"sensors/{key}": v for key, v in sensors.items()})

        # Workers take turns, so that a seed repeats. Each steps again while its last frame is being written.
        for index in itertools.cycle(range(len(pool))):
            view, outcome, last = pool.receive(index)
            view, last = _copy(view), last and _copy(last)
            if not waiting and math.isinf(budget.seconds):
                size = sum(len(Deflater()(view.observation[key])) for key in pool.schema.cameras)
                check_disk(folder, size * budget.steps, f"Recording {budget.steps:,} frames", "Record fewer.")
            if last:
                actors[index].reset()
            choice = actors[index].act(view.observation)
            pool.step(index, choice)
            if index in waiting:
                before, chosen = waiting[index]
                action = outcome.applied.action if outcome.applied else pool.actions.to_env(chosen)
                write(episodes[index], before, action=action, reward=outcome.reward, terminal=False)
            if last:
                write(episodes[index], last, terminal=outcome.terminated)
                episodes[index] = next(numbers)
            waiting[index] = view, np.array(choice)
            progress.update(budget.used(writer.frames), f"{writer.frames:,} frames, {writer.episodes:,} episodes")
            # However little time there is, an encoder needs one frame to learn from and one to check on.
            if writer.frames >= min(2, budget.steps) and (budget.over(writer.frames) or until()):
                break
        for index in range(len(pool)):
            pool.receive(index)
        pool.rest()
    return Tally(writer.frames, writer.episodes, pool.env_steps - steps_before)


def _copy(view: View) -> View:
    return View({key: value.copy() for key, value in view.observation.items()}, view.state)
