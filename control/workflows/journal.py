"""How far a `run` has come, so that it can be resumed."""

from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from ...ae.training.train import FREE_ON_RESUME
from ...data.envs.recipe import TIMEOUTS
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget
from ...data.system.files import check_file_free, write_text
from ...data.system.stored import Record, check_unchanged, dump_header, parse_header
from ..config.resolve import stored_settings
from ..config.settings import Settings
from ..stages import AS_BEFORE

Stage = Literal["start", "dataset", "encoder", "agent"]
JOURNAL = "run.json"
KIND = "run"
VERSION = 2
# The settings that can no longer take effect once a stage has begun.
_SPENT: dict[Stage, tuple[str, ...]] = {
    "start": ("preset", "env.*"),
    "encoder": ("collect.*", "run.collect_share", "ae.*"),
    "agent": ("run.ae_steps", "run.ae_share"),
}


class _Entry(Record, frozen=True):
    """`seconds` and `env_steps` were spent before `stage` began; each stage's own files count the rest."""

    settings: dict[str, Any]
    given: str | None
    seed: int
    forced: bool
    stage: Stage
    seconds: float
    env_steps: int
    # The fingerprint of a dataset that was given, and whether demonstrations were.
    dataset: str = ""
    demos: bool = False
    kind: str = KIND
    version: int = VERSION


class Journal:
    """A run that is `resumed` keeps the `settings`, `seed` and `forced` of its start. Only `begin` starts to write."""

    def __init__(self, folder: Path, force: bool, resume: bool, seed: int | None) -> None:
        self._path, self._given_seed = folder / JOURNAL, seed
        check_file_free(self._path, True, b'"kind": "run"')
        self.resumed = resume and self._path.exists()
        self._entry = _Entry({}, None, seed or 0, force, "start", 0.0, 0)
        if self.resumed:
            self._entry = parse_header(self._path.read_bytes(), _Entry, KIND, VERSION, self._path)
        # Whether the encoder in the folder is that of a run that this one replaces.
        replaced = self._path.read_bytes() if force and self._path.exists() and not self.resumed else b""
        self.replaces_encoder = bool(replaced) and b'"given": "--encoder"' not in replaced
        self.settings, self.seed, self.forced = self._entry.settings, self._entry.seed, self._entry.forced
        self.env_steps = self._entry.env_steps

    def check(self, settings: Settings, given: str | None, dataset: str, demos: bool, needs_demos: bool) -> None:
        """Refuse to resume with what would be ignored. `needs_demos` says that no checkpoint holds them yet."""
        entry, subject = self._entry, f"{self._path.parent} was started"
        if self.resumed:
            if given != entry.given:
                was = f"with {entry.given}" if entry.given else f"without {given}"
                raise LatentpilotError(f"{subject} {was}. Resume it in the same way.")
            if entry.demos and needs_demos and not demos:
                raise LatentpilotError(f"{subject} with --demos. Resume it in the same way.")
            if entry.dataset not in ("", dataset):
                raise LatentpilotError(f"{subject} with another --dataset. {AS_BEFORE}")
            if self._given_seed is not None:
                check_unchanged({"--seed": entry.seed}, {"--seed": self._given_seed}, subject, AS_BEFORE)
            fixed = [name for stage, names in _SPENT.items() if self.has_begun(stage) for name in names]
            # A refresh still reads the learning rate.
            free = [f"ae.{name}" for name in (("learning_rate",) if self.has_begun("agent") else FREE_ON_RESUME)]
            free += [f"env.{name}" for name in TIMEOUTS]
            check_unchanged(stored_settings(self.settings), settings, subject, AS_BEFORE, fixed, free)
        self._entry = msgspec.structs.replace(entry, given=given, dataset=dataset, demos=demos or entry.demos)

    def begin(self, settings: Settings, budget: Budget, steps: int) -> None:
        """`steps` is what the start-up check took."""
        self._budget = budget
        budget.spend(self._entry.seconds)
        self.env_steps = self.env_steps if self.resumed else steps
        self._write(settings=msgspec.to_builtins(settings), env_steps=self.env_steps, version=VERSION)

    def has_begun(self, stage: Stage) -> bool:
        return get_args(Stage).index(self._entry.stage) >= get_args(Stage).index(stage)

    def enter(self, stage: Stage) -> bool:
        """Note that a stage begins, and say whether it had begun before."""
        if self._entry.stage == stage:
            return True
        self._write(stage=stage, seconds=self._budget.elapsed, env_steps=self.env_steps)
        return False

    def note_replaced(self) -> None:
        """From now on, all that is in the folder belongs to this run."""
        self._write(forced=False)

    def _write(self, **changes: Any) -> None:
        self._entry = msgspec.structs.replace(self._entry, **changes)
        write_text(self._path, dump_header(self._entry) + "\n")
