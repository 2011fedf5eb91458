"""How far a `run` has come, and what it or an agent's training must share with its start to be resumed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from ..ae.encoder import Encoder
from ..ae.preprocess import as_tensor
from ..ae.snapshot import load_snapshot
from ..ae.store import load_encoders
from ..ae.training.train import FREE_ON_RESUME
from ..data.dataset.shard import SHARDS
from ..data.envs.actions import ActionMap
from ..data.envs.pool import EnvPool
from ..data.envs.recipe import TIMEOUTS
from ..data.errors import LatentpilotError
from ..data.schema import Schema
from ..data.system.budget import Budget
from ..data.system.files import PathLike, as_paths, check_file_free, fingerprint, write_text
from ..data.system.folders import current
from ..data.system.stored import Record, check_unchanged, dump_header, parse_header
from .agent.store import CHECKPOINT, ENCODER, Header
from .config.resolve import stored_settings
from .config.settings import Algo, Settings, section_name

Sources = PathLike | Sequence[PathLike] | None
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
# Those that a checkpoint has built in, and the same of its algorithm's.
_BUILT_IN = "preset", "env.*", "workers", "agent.history", "agent.her", "agent.sde"
_SHAPING = "hidden", "activation", "layer_norm", "lstm_size", "buffer_size", "reward_scale"
_STARTING = "learning_starts", "initial_entropy_weight"
_AS_BEFORE = "Resume with the same one, or start again."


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
                raise LatentpilotError(f"{subject} with another --dataset. {_AS_BEFORE}")
            fixed = [name for stage, names in _SPENT.items() if self.has_begun(stage) for name in names]
            # A refresh still reads the learning rate.
            free = [f"ae.{name}" for name in (("learning_rate",) if self.has_begun("agent") else FREE_ON_RESUME)]
            _check_settings(subject, entry, settings, self._given_seed, fixed, free)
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


def sources_fingerprint(sources: Sources) -> str:
    """Tells datasets and recordings from others, wherever they have been moved, without reading them whole."""
    parts = set()
    for path in map(Path, as_paths(sources)):
        everything = (file for file in (path, *path.rglob("[!.]*")) if file.is_file())
        if not (files := sorted(current(path).glob(SHARDS)) or sorted(everything)):
            raise LatentpilotError(f"{path} {'is empty' if path.exists() else 'does not exist'}. Check the path.")
        parts.add(f"{len(files)}:{fingerprint(files[0])}:{fingerprint(files[-1])}")
    return " ".join(sorted(parts))


def check_checkpoint(
    folder: Path, earlier: Header, pool: EnvPool, encoders: Mapping[str, Encoder], settings: Settings, seed: int | None
) -> Algo:
    """Refuse what the training in `folder` could not carry on with, or would ignore. Returns its algorithm."""
    subject, algo = f"{folder} was trained", load_snapshot(folder / CHECKPOINT)["identity"]["algorithm"]
    check_unchanged({"algorithm": algo}, {"algorithm": settings.agent.algo or algo}, subject, _AS_BEFORE)
    fixed = [*_BUILT_IN, *(f"{section_name(algo)}.{name}" for name in (*_SHAPING, *_STARTING))]
    _check_settings(subject, earlier, msgspec.structs.replace(settings, workers=len(pool)), seed, fixed)
    if _spaces(earlier.interface.schema, earlier.interface.actions) != _spaces(pool.schema, pool.actions):
        raise LatentpilotError(f"{subject} with another observation or action space. {_AS_BEFORE}")
    own = load_encoders(folder / ENCODER) if encoders else {}
    if not all(key in own and _same_encoder(each, own[key]) for key, each in encoders.items()):
        raise LatentpilotError(f"{subject} with another encoder. Its own is {folder / ENCODER}.")
    return algo


def _check_settings(
    subject: str,
    earlier: _Entry | Header,
    settings: Settings,
    seed: int | None,
    fixed: Sequence[str],
    free: Sequence[str] = (),
) -> None:
    if seed is not None:
        check_unchanged({"--seed": earlier.seed}, {"--seed": seed}, subject, _AS_BEFORE)
    free = [*free, *(f"env.{name}" for name in TIMEOUTS)]
    check_unchanged(stored_settings(earlier.settings), settings, subject, _AS_BEFORE, fixed, free)


def _spaces(schema: Schema, actions: ActionMap) -> tuple[Any, ...]:
    """A camera's kinds and bounds are its encoder's matter."""
    cameras = {key: (spec.shape, spec.dtype) for key, spec in schema.cameras.items()}
    return cameras, schema.unmeasured().sensors, schema.rendered, actions


def _same_encoder(first: Encoder, second: Encoder) -> bool:
    """By what they compute, as an outside network is stored in another form than it was given in."""
    spec = first.spec
    if (spec.hwc, first.latent_dim) != (second.spec.hwc, second.latent_dim):
        return False
    frames = as_tensor(np.random.default_rng(0).uniform(spec.low, spec.high, (2, *spec.hwc)).astype(spec.dtype))
    ours, theirs = ((each(frames) * each.std + each.mean).cpu() for each in (first, second))
    return bool((ours - theirs).abs().max() <= 1e-3 * ours.abs().max())
