"""The encoder's and the agent's stage, and their shares of a budget, as `run`, `train-agent` and `sweep` wire them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..ae.encoder import Encoder
from ..ae.settings import AeSettings
from ..ae.store import Encoders, encoders_for, load_encoders
from ..ae.training.trainer import training_threads
from ..data.checks.examine import check_start
from ..data.dataset.reader import Dataset
from ..data.dataset.shard import SHARDS
from ..data.envs.pool import EnvPool
from ..data.errors import LatentpilotError
from ..data.importers.opening import open_frames
from ..data.system.budget import Budget
from ..data.system.files import (
    WRITER,
    OutputFolder,
    PathLike,
    as_paths,
    current,
    discard,
    fingerprint,
    locked,
    write_text,
)
from ..data.system.stored import check_unchanged
from .agent.store import AGENT_FILES, CURVE, DEMOS, ENCODER, resumable
from .config.resolve import CommandLine, Overrides, stored_settings
from .config.settings import AgentSettings, Algo, Settings, section_name
from .training.checks import check_room, check_training, same_encoder
from .training.train import Origin, TrainedAgent, train_on

Sources = PathLike | Sequence[PathLike] | None
AS_BEFORE = "Resume with the same one, or start again."
_DEFAULT_MINUTES = 5.0
# Collection takes at most this share of a step budget.
_COLLECTED_STEPS = 0.2
_MOST_AE_SECONDS = 150.0


def origin_of(frames: Dataset, played: bool, settings: Settings, budget: Budget) -> Origin:
    return Origin(frames, played, ae_share(settings, budget), training_threads())


def sources_fingerprint(sources: Sources) -> str:
    """Tells datasets and recordings from others, wherever they have been moved, without reading them whole."""
    parts = set()
    for path in map(Path, as_paths(sources)):
        everything = (file for file in (path, *path.rglob("[!.]*")) if file.is_file())
        if not (files := sorted(current(path).glob(SHARDS)) or sorted(everything)):
            raise LatentpilotError(f"{path} {'is empty' if path.exists() else 'does not exist'}. Check the path.")
        parts.add(f"{len(files)}:{fingerprint(files[0])}:{fingerprint(files[-1])}")
    return " ".join(sorted(parts))


def refuse_unused(given: Overrides | None, settings: Settings, algo: Algo, demos: bool, own_encoder: bool) -> None:
    """Refuse what the command line sets for an algorithm, or a part of one, that does not run."""
    if not isinstance(given, CommandLine):
        return
    others = {"sac", "td3", "dqn", "ppo", "a2c"} - {section_name(algo)}
    given.refuse(f"{algo.upper()} runs here, and reads the {section_name(algo)} settings", *others)
    for used, needs, *names in (
        (algo == "recurrent-ppo", "--algo recurrent-ppo", "ppo.lstm_size"),
        (settings.agent.her, "--her", "agent.her_strategy", "agent.her_share"),
        (demos, "--demos", "agent.demo_share", "imitation"),
        (settings.env.realtime, "--realtime", "agent.realtime_noise"),
        (own_encoder, "an encoder that the run trains itself", "run.ae_steps", "run.ae_share", "run.collect_share"),
        (own_encoder, "an encoder that the run may refresh", "run.rounds", "run.drift_db"),
    ):
        if not used:
            given.refuse(f"it needs {needs}", *names)


class AgentStage:
    """An agent's training. Making it decides between start, resume, replace and refuse; only `train` writes."""

    def __init__(self, folder: PathLike, force: bool, resume: bool, demos: Sources = None) -> None:
        self.output, self._demos = OutputFolder(folder, AGENT_FILES, force, resume), as_paths(demos)
        self._folder = current(self.output.path)
        if Path(folder).exists():
            # A second command is refused before it touches the env.
            with locked(Path(folder)):
                pass
        self.earlier = resumable(self._folder) if resume else None
        self._note = f"{WRITER}: {sources_fingerprint(demos)}\n"
        self._opened, self._recorded = ExitStack(), None

    def check(
        self,
        pool: EnvPool,
        encoder: Encoders | None,
        settings: Settings,
        given: Overrides | None,
        budget: Budget,
        seed: int | None,
    ) -> dict[str, Encoder] | None:
        """Refuse all that would fail later, or be ignored. Returns `encoder`, loaded."""
        folder, earlier, noted = self._folder, self.earlier, self._folder / DEMOS
        if self._demos and not earlier:
            self._recorded = self._opened.enter_context(open_frames(*self._demos))
        algo = check_training(pool, settings, self._recorded, folder if earlier else None)
        refuse_unused(given, settings, algo, bool(self._demos or (earlier and noted.exists())), encoder is None)
        encoders = None if encoder is None else encoders_for(pool.schema.cameras, encoder, pool.recipe.id)
        if earlier:
            subject, spent = f"{folder} was trained", ("learning_starts", "initial_entropy_weight")
            fixed = ["preset", *(f"{section_name(algo)}.{name}" for name in spent)]
            check_unchanged(stored_settings(earlier.settings), settings, subject, AS_BEFORE, fixed)
            seed = earlier.seed if seed is None else seed
            check_unchanged({"--seed": earlier.seed}, {"--seed": seed}, subject, AS_BEFORE)
            # Format 1 did not note its demonstrations.
            if self._demos and (noted.read_text("utf-8") != self._note if noted.exists() else earlier.version > 1):
                raise LatentpilotError(f"{subject} without these --demos. Leave them out, or start again.")
            own = load_encoders(folder / ENCODER) if encoders else {}
            if encoders and not all(key in own and same_encoder(each, own[key]) for key, each in encoders.items()):
                raise LatentpilotError(f"{subject} with another encoder. Its own is {folder / ENCODER}.")
        latents = [encoders[key].latent_dim if encoders else settings.ae.latent_dim for key in pool.schema.cameras]
        check_room(pool, settings, algo, budget, folder, 4 * sum(latents), not encoders and settings.run.rounds > 1)
        if settings.checks:
            check_start(pool, seed or 0)
        return encoders

    def train(
        self, pool: EnvPool, encoder: Encoders, settings: Settings, budget: Budget, seed: int, device: str, **more: Any
    ) -> tuple[TrainedAgent, int]:
        """As `train_on`, which takes the `more`."""
        with self._opened, self.output as output:
            if self._demos:
                write_text(output.path / DEMOS, self._note)
            elif not self.earlier:
                discard(output.path, DEMOS)
            trained, count = train_on(
                pool, encoder, output.path, settings, budget, seed, device, self._recorded, self.earlier, **more
            )
        return replace(trained, agent=output.path, curve=output.path / CURVE), count


def agent_budget(settings: AgentSettings) -> Budget:
    return Budget.of(settings.steps, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))


def collect_share(settings: Settings, budget: Budget) -> tuple[int, float | None]:
    """The frames to record, and the most seconds that it may take."""
    count = int(min(settings.collect.frames, max(2, _COLLECTED_STEPS * budget.steps / settings.env.repeat)))
    return count, settings.run.collect_share * budget.seconds if math.isfinite(budget.seconds) else None


def ae_share(settings: Settings, budget: Budget) -> AeSettings:
    ae = settings.ae
    if not math.isfinite(budget.seconds):
        return ae if ae.steps or ae.minutes else msgspec.structs.replace(ae, steps=settings.run.ae_steps)
    seconds = min(settings.run.ae_share * budget.seconds, _MOST_AE_SECONDS)
    if ae.steps or ae.minutes:
        seconds = min(60 * (ae.minutes or math.inf), budget.seconds_left / 2)
    return msgspec.structs.replace(ae, minutes=max(seconds, 0.01) / 60)
