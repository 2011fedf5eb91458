"""Records what actors see in a pool of envs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..envs.explore import Actor, Row, explorer_for
from ..envs.pool import EnvPool, env_seeds
from ..envs.recipe import TIMEOUTS
from ..realtime.guard import Timing
from ..system.budget import Budget, stop_gently, stop_requested
from ..system.files import PathLike
from ..system.folders import OutputFolder
from ..system.progress import Progress
from ..system.resources import check_disk
from ..system.stored import check_unchanged
from .reader import Dataset
from .shard import DATASET_FILES, Deflater
from .shard_writer import DatasetWriter, drafting_in

# They do not change what a row means, so a person may add to what random play recorded.
_FREE = *TIMEOUTS, "realtime", "neutral", "home"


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
    until: Callable[[], bool] = lambda: False,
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
        earlier.check_cameras(pool.schema.cameras, pool.recipe.id)
        recipes = {"env": earlier.recipe or pool.recipe}, {"env": pool.recipe}
        advice = "Record into another folder; train-ae takes several."
        check_unchanged(*recipes, f"{out} was recorded", advice, free=[f"env.{name}" for name in _FREE])
        with drafting_in(folder := Path(out)):
            # Otherwise the same seed would record the same episodes again.
            tally = filler(folder, budget, seed + (len(earlier) << 32))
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
    until: Callable[[], bool] = lambda: False,
) -> Tally:
    """Add to a folder, which others may be adding to as well. `budget` counts frames."""
    steps_before, seeds, cameras = pool.env_steps, env_seeds(seed, "collect", len(pool)), pool.schema.cameras
    most = budget.most_steps
    if actors is None and not pool.recipe.realtime:
        source = _wandering(pool, seeds, int(budget.steps))
    else:
        source = pool.rows(seeds, actors or [explorer_for(pool.actions, pool.recipe, seeds[0] + 1)])
    with DatasetWriter(folder, cameras, pool.recipe, pool.schema, pool.actions) as writer, Progress("collect") as bar:
        for batch in source:
            if batch and not writer.frames:
                size = sum(len(x if isinstance(x, bytes) else Deflater()(x)) for x in batch[0].frames.values())
                check_disk(folder, size * most, f"Recording {most:,.0f} frames", "Record fewer.")
            for row in batch[: int(budget.steps) - writer.frames]:
                writer.add(*row)
            bar.update(budget.used(writer.frames), f"{writer.frames:,} frames, {writer.episodes:,} episodes")
            # However little time there is, an encoder needs one frame to learn from and one to check on.
            if writer.frames >= min(2, budget.steps) and (budget.over(writer.frames) or until()):
                break
        pool.rest()
        pool.drain()
    return Tally(writer.frames, writer.episodes, pool.env_steps - steps_before)


def _wandering(pool: EnvPool, seeds: Sequence[int], frames: int) -> Iterator[list[Row]]:
    """Each worker explores for an equal share of the frames, so that a seed repeats though none waits for another."""
    shares = {index: (frames + len(pool) - 1 - index) // len(pool) for index in range(min(frames, len(pool)))}
    for index, share in shares.items():
        pool.ask(index, "start_wandering", seeds[index], share)
    while shares:
        for index in pool.ready(shares):
            batch, steps = pool.answer(index)
            pool.env_steps += steps
            pool.episodes += sum("action" not in row.values for row in batch)
            if left := shares.pop(index) - len(batch):
                shares[index] = left
                pool.ask(index, "wander", left)
            yield [row._replace(episode=row.episode * len(pool) + index) for row in batch]
