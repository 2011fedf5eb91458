"""A sweep's own files: what it was asked to do, and how far each of its runs has come."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import filelock
import msgspec

from ...data.system.files import make_folder, write_text
from ...data.system.stored import Count, Natural, Record, dump_header, parse_header
from ..config.resolve import resolve
from ..config.settings import Settings

Arm = Literal["latent", "pixels", "state", "random"]
PLAN = "sweep.json"
OUTCOME = "outcome.json"
VERSION = 1


class Plan(Record, frozen=True):
    """`settings` are whole, presets included, so that every node runs the same. `work` is the runs' folder."""

    settings: dict[str, Any]
    space: dict[str, Any]
    compare: tuple[Arm, ...]
    dataset: str | None
    encoder: str | dict[str, str] | None
    demos: tuple[str, ...] | str | None
    episodes: Count
    seed: Natural
    work: str = "runs"
    # The number of trials with which the search has ended.
    searched: Natural = 0
    kind: str = "sweep"
    version: int = VERSION

    def settings_with(self, changes: dict[str, Any]) -> Settings:
        return resolve(self.settings["env"]["id"], overrides=changes, earlier=self.settings)


class Job(Record, frozen=True):
    """One training and its score. A `trial` belongs to the search, and may be stopped early."""

    seed: Natural
    changes: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    arm: Arm = "latent"
    trial: bool = False

    @property
    def name(self) -> str:
        return f"trial-{digest(self.changes)}" if self.changes else self.arm

    def folder(self, work: Path) -> Path:
        return work / f"{self.name}-seed{self.seed}"


class Outcome(Record, frozen=True):
    """`interim` is the best return at each evaluation so far, and `curve` the training return by env steps."""

    job: Job
    started: float
    interim: dict[int, float] = {}  # noqa: RUF012
    mean_return: float | None = None
    success_rate: float | None = None
    env_steps: int = 0
    seconds: float = 0.0
    curve: tuple[tuple[int, float], ...] = ()
    error: str | None = None
    kind: str = "outcome"
    version: int = VERSION


class Cost(Record, frozen=True):
    """What a shared dataset or encoder took. Every run that uses it is charged in full."""

    env_steps: int
    seconds: float
    kind: str = "cost"
    version: int = VERSION


Stored = TypeVar("Stored", Plan, Outcome, Cost)


def digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:8]


def read(path: Path, kind: type[Stored]) -> Stored | None:
    name = next(field.default for field in msgspec.structs.fields(kind) if field.name == "kind")
    return parse_header(path.read_bytes(), kind, name, VERSION, path) if path.exists() else None


def write(path: Path, record: Stored) -> Stored:
    write_text(path, dump_header(record) + "\n")
    return record


def outcomes(work: Path) -> list[Outcome]:
    """In the order in which they began."""
    found = (read(path, Outcome) for path in work.glob(f"*/{OUTCOME}"))
    return sorted(filter(None, found), key=lambda outcome: outcome.started)


@contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Wait until no other run, on any node, works in this folder."""
    make_folder(folder)
    with filelock.FileLock(folder / ".turn"):
        yield
