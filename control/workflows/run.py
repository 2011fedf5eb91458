"""`latentpilot run`: collect, train an encoder, train an agent and evaluate it, within one budget."""

import itertools
import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from ...ae.device import pick_device
from ...ae.encoder import Encoder
from ...ae.store import Encoders, load_encoders
from ...ae.training.train import check_encoder_free, picture_path, train_encoder
from ...data.dataset.reader import Dataset, is_dataset
from ...data.dataset.record import record
from ...data.dataset.shard import DATASET_FILES
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import UNFINISHED, OutputFolder, PathLike, copy_file, fingerprint, in_use, locked
from ..agent.store import AGENT_FILES, ENCODER, load_agent
from ..agent.video import check_video
from ..config.resolve import Overrides, resolve_after
from ..config.settings import Settings
from ..stages import AgentStage, Sources, agent_budget, collect_share, origin_of, sources_fingerprint
from ..training.train import Origin, TimeSplit
from .evaluate import evaluate_on
from .journal import Journal
from .train_agent import resolve_for


@dataclass(frozen=True)
class Run:
    """What a run wrote and scored. Stages that were given, or not reached, are None.

    `encoder` is the one that the agent acts on, and `picture` shows the first round's at work.
    """

    folder: Path | None = None
    dataset: Path | None = None
    encoder: Path | None = None
    picture: Path | None = None
    agent: Path | None = None
    curve: Path | None = None
    video: Path | None = None
    val_psnr: float | None = None
    mean_return: float | None = None
    std_return: float | None = None
    returns: tuple[float, ...] = ()
    cut_episodes: int = 0
    success_rate: float | None = None
    uses_images: bool | None = None
    rounds: int = 0
    env_steps: int = 0
    eval_steps: int = 0
    seconds: float = 0.0
    time_split: TimeSplit | None = None
    interrupted: bool = False
    timing: Timing | None = None


@stop_gently()
def run(
    env: str,
    out: PathLike | None = None,
    *,
    dataset: PathLike | None = None,
    encoder: Encoders | None = None,
    algo: str | None = None,
    her: bool | None = None,
    demos: Sources = None,
    steps: int | None = None,
    minutes: float | None = None,
    episodes: int | None = None,
    video: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
    resume: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Run:
    """Go from an env to a scored agent. With neither `steps` nor `minutes`, it takes five minutes.

    `dataset` skips collection, and `encoder` skips the autoencoder too. `out` defaults to a new folder in runs/.
    `resume` carries on in `out` with its settings, and the budget counts what was spent before.
    """
    check_sources(dataset, encoder)
    if resume and out is None:
        raise LatentpilotError("--resume needs the run's folder: --out DIR")
    folder = Path(out) if out is not None else _new_folder(env)
    with ExitStack() as stack:
        stack.enter_context(locked(folder, folder=True))
        journal = Journal(folder, force, resume, seed)
        frames = stack.enter_context(open_frames(dataset)) if dataset is not None else None
        flags = {"algo": algo, "her": her, "steps": steps, "minutes": minutes, "eval_episodes": episodes}
        chosen = resolve_run(env, frames, encoder, config, settings, journal.settings, agent=flags)
        budget, replacing = agent_budget(chosen.agent), force or journal.resumed
        given = "--encoder" if encoder is not None else "--dataset" if frames else None
        # Every output is checked now, so that no stage's work is lost to a later one's refusal. Until a replacement
        # has begun, the agent in the folder is the one to be replaced.
        home = folder / "agent"
        ours = not journal.forced or bool(AGENT_FILES.ours(home / UNFINISHED))
        stage = AgentStage(home, journal.forced, journal.has_begun("agent") and ours, demos)
        journal.check(chosen, given, sources_fingerprint(dataset), bool(demos), not stage.earlier)
        # An earlier agent keeps its encoder beside it until it is replaced.
        first = folder / UNFINISHED / ENCODER if journal.forced and stage.output.path != home else folder / ENCODER
        if given is None:
            OutputFolder(folder / "dataset", DATASET_FILES, journal.forced, journal.resumed)
        if encoder is None or journal.replaces_encoder:
            for path in {folder / ENCODER, first}:
                check_encoder_free(path, journal.forced, journal.has_begun("encoder"))
        if video is not None:
            check_video(Path(video), replacing)
        pick_device(device)
        pool = stack.enter_context(EnvPool(chosen.env, chosen.workers))
        if frames:
            _check_cameras(frames, pool)
        encoders = stage.check(pool, encoder, chosen, settings, budget, journal.seed)
        journal.begin(msgspec.structs.replace(chosen, workers=len(pool)), budget, pool.env_steps)
        if encoders and journal.replaces_encoder:
            _remove_encoder(folder / ENCODER, encoders)

        result, origin = Run(), None
        if encoders is None:
            if frames is None:
                result = Run(dataset=_collect(pool, folder / "dataset", chosen, budget, journal))
                frames = Dataset(result.dataset or folder)
            stack.enter_context(in_use(*frames.folders))
            origin = origin_of(frames, result.dataset is not None, chosen, budget)
            if not stop_requested():
                encoders = _train_encoder(origin, first, budget, journal, device)
                result = replace(result, encoder=encoders, picture=picture_path(encoders))
        result = replace(result, env_steps=journal.env_steps)
        if encoders is not None and not stop_requested():
            journal.enter("agent")
            if stage.output.path == home:
                journal.note_replaced()
            rest = Budget(chosen.agent.steps and max(1, chosen.agent.steps - journal.env_steps), budget.seconds_left)
            follow = partial(_follow_agent, folder, stage.output, origin is not None)
            trained, count = stage.train(
                pool, encoders, chosen, rest, journal.seed, device, later_evaluations=1, interim=follow, origin=origin
            )
            follow()
            if trained.agent == home:
                journal.note_replaced()
                if origin:
                    _drop_draft(first, folder / ENCODER)
                    result = replace(result, picture=picture_path(folder / ENCODER))
            budget.spend(budget.seconds_left - rest.seconds_left if math.isfinite(budget.seconds) else 0)
            # Better a little late than with no score at all.
            closing, overtime = Budget(seconds=max(0.0, budget.seconds_left)), 5 + 0.05 * budget.seconds
            agent, before = load_agent(trained.agent), pool.env_steps
            scored = evaluate_on(pool, agent, episodes or count, journal.seed, closing, video, replacing, overtime)
            shared = ("mean_return", "std_return", "cut_episodes", "success_rate", "uses_images", "video")
            result = replace(
                result,
                **{name: getattr(scored, name) for name in shared},
                **{name: getattr(trained, name) for name in ("agent", "curve", "time_split", "rounds")},
                returns=tuple(scored.returns),
                encoder=(folder if origin and trained.agent == home else trained.agent) / ENCODER,
                env_steps=result.env_steps + trained.env_steps,
                eval_steps=trained.eval_steps + pool.env_steps - before,
            )
        if origin and result.encoder:
            scores = [each.info.statistics.val_psnr for each in load_encoders(result.encoder).values()]
            result = replace(result, val_psnr=fmean(scores))
    return replace(result, folder=folder, seconds=budget.elapsed, interrupted=stop_requested(), timing=pool.timing)


def check_sources(dataset: PathLike | None, encoder: Encoders | None) -> None:
    if dataset is not None and encoder is not None:
        raise LatentpilotError("An encoder needs no dataset. Give one of --dataset and --encoder.")


def resolve_run(
    env: str,
    frames: Dataset | None,
    encoder: Encoders | None,
    config: PathLike | None,
    overrides: Overrides | None,
    earlier: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Settings:
    """Resolve for a run that is given frames, an encoder or neither."""
    if encoder is None:
        return resolve_after(frames.recipe if frames else None, env, config, overrides, earlier, **flags)
    return resolve_for(encoder, env, config, overrides, earlier, **flags)


def _check_cameras(frames: Dataset, pool: EnvPool) -> None:
    cameras = pool.schema.cameras
    if len(cameras) == len(frames.cameras) == 1:
        # A lone camera's name does not matter: imported frames cannot know what the env calls it.
        cameras = dict(zip(frames.cameras, cameras.values(), strict=True))
    frames.check_cameras(cameras, pool.recipe.id)


def _train_encoder(origin: Origin, path: Path, budget: Budget, journal: Journal, device: str) -> Path:
    if journal.has_begun("agent"):
        return path
    begun, resume = budget.elapsed, journal.enter("encoder")
    trained = train_encoder(
        origin.frames, path, origin.ae, seed=journal.seed, device=device, force=journal.forced, resume=resume
    )
    budget.spend(max(0.0, trained.seconds - (budget.elapsed - begun)))
    return trained.encoder


def _remove_encoder(path: Path, given: Mapping[str, Encoder]) -> None:
    """An earlier run's would pass for the new agent's. The earlier agent has its own copy."""
    if path.resolve() not in [Path(each.name).resolve() for each in given.values()]:
        path.unlink(missing_ok=True)
        picture_path(path).unlink(missing_ok=True)


def _follow_agent(folder: Path, agent: OutputFolder, own: bool, *_: object) -> None:
    """Keep the run's `own` encoder that of the kept policy, as any other would mislead beside model.zip."""
    path = folder / ENCODER
    if (
        own
        and agent.path.parent == folder
        and not (path.exists() and fingerprint(agent.path / ENCODER) == fingerprint(path))
    ):
        copy_file(agent.path / ENCODER, path)


def _drop_draft(draft: Path, path: Path) -> None:
    """Its agent is in place now, and `path` follows that."""
    if draft != path:
        picture_path(draft).replace(picture_path(path))
        draft.unlink()
        with suppress(OSError):
            draft.parent.rmdir()


def _collect(pool: EnvPool, out: Path, settings: Settings, budget: Budget, journal: Journal) -> Path:
    if journal.has_begun("encoder"):
        return out
    count, seconds = collect_share(settings, budget)
    # A replacement that was cut short starts again, as the frames in the folder are then the old ones.
    append = journal.enter("dataset") and not journal.forced and is_dataset(out)
    held = len(Dataset(out)) if append else 0
    journal.env_steps += held * pool.recipe.repeat
    if held >= count:
        return out
    done = record(pool, out, count - held, seconds=seconds, seed=journal.seed, append=append, force=journal.forced)
    journal.env_steps += done.env_steps
    return done.dataset


def _new_folder(env: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", env.rpartition(":")[2])
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
