"""Datasets and encoders, made once for all the runs whose settings and seed would make the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...ae.training.train import train_encoder
from ...data.dataset.record import record
from ...data.envs.pool import EnvPool
from ...data.importers.opening import open_frames
from ...data.system.budget import Budget
from ...data.system.files import in_use
from ..config.settings import Settings
from ..stages import collect_share, origin_of
from ..training.train import Origin
from .plan import Cost, digest, in_turn, read, write


@contextmanager
def shared_encoder(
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
            budget.spend(before - budget.elapsed)
            cost = write(folder / "cost.json", Cost(make(), budget.elapsed - before))
    budget.spend(before + cost.seconds - budget.elapsed)
    return cost.env_steps
