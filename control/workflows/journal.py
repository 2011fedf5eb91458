"""How far a `run` has come, so that it can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from ...data.envs.recipe import TIMEOUTS
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget
from ...data.system.files import atomic, check_file_free, locked, make_folder
from ...data.system.stored import Record, dump_header, parse_header
from ..config.settings import Settings

Stage = Literal["start", "dataset", "encoder", "agent"]
JOURNAL = "run.json"
KIND = "run"
VERSION = 1


class _Entry(Record, frozen=True):
    """`seconds` and `env_steps` were spent before `stage` began; each stage's own files count the rest."""

    settings: dict[str, Any]
    given: str | None
    seed: int
    forced: bool
    stage: Stage
    seconds: float
    env_steps: int
    kind: str = KIND
    version: int = VERSION


class Journal:
    def __init__(self, folder: Path, resume: bool) -> None:
        self._path = folder / JOURNAL
        check_file_free(self._path, True, b'"kind": "run"')
        self.resumed = resume and self._path.exists()
        self._entry = _Entry({}, None, 0, False, "start", 0.0, 0)
        if self.resumed:
            self._entry = parse_header(self._path.read_bytes(), _Entry, KIND, VERSION, self._path)
        self.settings, self.seed, self.forced = self._entry.settings, self._entry.seed, self._entry.forced
        self.env_steps = self._entry.env_steps

    def check(self, settings: Settings, given: str | None) -> None:
        """Refuse to resume with another env, or another source of frames."""
        if not self.resumed:
            return
        if given != self._entry.given:
            was = f"with {self._entry.given}" if self._entry.given else f"without {given}"
            raise LatentpilotError(f"{self._path.parent} was started {was}. Resume it in the same way.")
        for name, value in msgspec.json.decode(msgspec.json.encode(settings.env)).items():
            if name not in TIMEOUTS and (was := self.settings["env"].get(name, value)) != value:
                raise LatentpilotError(
                    f"{self._path.parent} was started with another env.{name} ({was}, not {value}). "
                    "Resume with the same one, or start again."
                )

    def begin(self, settings: Settings, given: str | None, seed: int, force: bool, budget: Budget, steps: int) -> None:
        """`steps` is what the start-up check took."""
        self._budget = budget
        budget.spend(self._entry.seconds)
        if not self.resumed:
            self.seed, self.forced, self.env_steps = seed, force, steps
        changes = {"settings": msgspec.to_builtins(settings), "given": given, "seed": self.seed, "forced": self.forced}
        self._write(**changes, env_steps=self.env_steps)

    def is_past(self, stage: Stage) -> bool:
        return get_args(Stage).index(self._entry.stage) > get_args(Stage).index(stage)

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
        with atomic(self._path) as temporary:
            temporary.write_text(dump_header(self._entry) + "\n", "utf-8")


@contextmanager
def open_journal(folder: Path, resume: bool) -> Iterator[Journal]:
    """Hold a run's folder, which is not left behind if nothing was written."""
    if folder.exists() and not folder.is_dir():
        raise LatentpilotError(f"{folder} is a file. Give a folder name.")
    made = not folder.exists()
    make_folder(folder)
    try:
        with locked(folder):
            yield Journal(folder, resume)
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()
