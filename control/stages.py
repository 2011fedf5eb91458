"""The encoder's and the agent's stage, and their shares of a budget, as `run`, `train-agent` and `sweep` wire them."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..ae.encoder import Encoder
from ..ae.store import Encoders, encoders_for, first_encoder
from ..ae.training.trainer import training_threads
from ..data.checks.examine import check_start
from ..data.dataset.reader import Dataset
from ..data.envs.pool import EnvPool
from ..data.errors import LatentpilotError
from ..data.importers.opening import open_frames
from ..data.system.budget import Budget
from ..data.system.files import WRITER, PathLike, as_paths, discard, write_text
from ..data.system.folders import OutputFolder, current
from ..data.system.locks import locked
from .agent.store import AGENT_FILES, CURVE, DEMOS, resumable
from .config.resolve import CommandLine, Overrides, resolve_after
from .config.settings import AgentSettings, Algo, Settings, section_name
from .resume import Sources, check_checkpoint, sources_fingerprint
from .training.checks import check_room, check_training
from .training.train import Origin, TrainedAgent, train_on

_DEFAULT_MINUTES = 5.0
# Collection takes at most this share of a step budget.
_COLLECTED_STEPS = 0.2
_MOST_AE_SECONDS = 150.0


def open_given(dataset: PathLike | None, encoder: Encoders | None) -> AbstractContextManager[Dataset | None]:
    """The frames that are given in place of collecting, if any."""
    if dataset is not None and encoder is not None:
        raise LatentpilotError("An encoder needs no dataset. Give one of --dataset and --encoder.")
    return nullcontext() if dataset is None else open_frames(dataset)


def resolve_for(
    given: Dataset | Encoders | None,
    env: str,
    config: PathLike | None,
    overrides: Overrides | None,
    earlier: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Settings:
    """Resolve with the recipe that `given` was recorded with, and with the presets for its kind of encoder."""
    if given is None or isinstance(given, Dataset):
        return resolve_after(given.recipe if given else None, env, config, overrides, earlier, **flags)
    first = first_encoder(given)
    return resolve_after(first.info.recipe, env, config, overrides, earlier, encoder=first.label, **flags)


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


class AgentStage(ExitStack):
    """An agent's training. Making it decides between start, resume, replace and refuse; only `train` writes."""

    def __init__(self, folder: PathLike, force: bool, resume: bool, demos: Sources = None) -> None:
        super().__init__()
        self.output, self._demos = OutputFolder(folder, AGENT_FILES, force, resume), as_paths(demos)
        self._folder = current(self.output.path)
        if Path(folder).exists():
            # A second command is refused before it touches the env.
            with locked(Path(folder)):
                pass
        self.earlier = resumable(self._folder) if resume else None
        self._note = f"{WRITER}: {sources_fingerprint(demos)}\n"
        self._recorded: Dataset | None = None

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
            self._recorded = self.enter_context(open_frames(*self._demos))
        algo = check_training(pool, settings, self._recorded)
        encoders = None if encoder is None else encoders_for(pool.schema.cameras, encoder, pool.recipe.id)
        if earlier:
            algo = check_checkpoint(folder, earlier, pool, encoders or {}, settings, seed)
            # Format 1 did not note its demonstrations.
            if self._demos and (noted.read_text("utf-8") != self._note if noted.exists() else earlier.version > 1):
                raise LatentpilotError(f"{folder} was trained without these --demos. Leave them out, or start again.")
        refuse_unused(given, settings, algo, bool(self._demos or (earlier and noted.exists())), encoder is None)
        latents = [encoders[key].latent_dim if encoders else settings.ae.latent_dim for key in pool.schema.cameras]
        check_room(pool, settings, algo, budget, folder, 4 * sum(latents), encoder is None and settings.run.rounds > 1)
        if settings.checks:
            check_start(pool, earlier.seed if earlier else seed or 0)
        return encoders

    def train(
        self,
        pool: EnvPool,
        encoder: Encoders,
        settings: Settings,
        budget: Budget,
        spent_steps: int,
        seed: int,
        device: str,
        **more: Any,
    ) -> tuple[TrainedAgent, int]:
        """As `train_on`, which takes the `more`, on what is left of `budget`. The result counts earlier stages too."""
        steps = settings.agent.steps and max(1, settings.agent.steps - spent_steps)
        begun, rest = budget.elapsed, Budget(steps, budget.seconds_left)
        with self.output as output:
            if self._demos:
                write_text(output.path / DEMOS, self._note)
            elif not self.earlier:
                discard(output.path, DEMOS)
            trained, count = train_on(
                pool, encoder, output.path, settings, rest, seed, device, self._recorded, self.earlier, **more
            )
        charge(budget, begun, rest.elapsed)
        cost = {"env_steps": spent_steps + trained.env_steps, "seconds": budget.elapsed}
        return replace(trained, agent=output.path, curve=output.path / CURVE, **cost), count


def charge(budget: Budget, begun: float, seconds: float) -> None:
    """Count a stage as having taken `seconds`, though part of it was done before, or by another run."""
    budget.spend(begun + seconds - budget.elapsed)


def agent_budget(settings: AgentSettings) -> Budget:
    return Budget.of(settings.steps, settings.minutes or (None if settings.steps else _DEFAULT_MINUTES))


def collect_share(settings: Settings, budget: Budget) -> tuple[int, float | None]:
    """The frames to record, and the most seconds that it may take."""
    count = int(min(settings.collect.frames, max(2, _COLLECTED_STEPS * budget.steps / settings.env.repeat)))
    return count, settings.run.collect_share * budget.seconds if math.isfinite(budget.seconds) else None


def origin_of(frames: Dataset, played: bool, settings: Settings, budget: Budget) -> Origin:
    """With the autoencoder's share of the budget."""
    ae = settings.ae
    if math.isfinite(budget.seconds):
        seconds = min(settings.run.ae_share * budget.seconds, _MOST_AE_SECONDS)
        if ae.steps or ae.minutes:
            seconds = min(60 * (ae.minutes or math.inf), budget.seconds_left / 2)
        ae = msgspec.structs.replace(ae, minutes=max(seconds, 0.01) / 60)
    elif not (ae.steps or ae.minutes):
        ae = msgspec.structs.replace(ae, steps=settings.run.ae_steps)
    return Origin(frames, played, ae, training_threads())
