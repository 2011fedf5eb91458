"""`latentpilot run`: collect, train an encoder, train an agent and evaluate it, within one budget."""

import itertools
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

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
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import PathLike, copy_file, fingerprint
from ...data.system.folders import UNFINISHED, OutputFolder
from ...data.system.locks import in_use, locked
from ..agent.store import AGENT_FILES, ENCODER, load_agent
from ..config.resolve import Overrides
from ..config.settings import Settings
from ..resume import Journal, Sources, sources_fingerprint
from ..stages import AgentStage, agent_budget, charge, collect_share, open_given, origin_of, resolve_for
from ..training.train import Origin, TimeSplit, TrainedAgent
from .evaluate import check_video, evaluate_on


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
    if resume and out is None:
        raise LatentpilotError("--resume needs the run's folder: --out DIR")
    folder = Path(out) if out is not None else _new_folder(env)
    home, beside = folder / "agent", folder / ENCODER
    with ExitStack() as stack:
        stack.enter_context(locked(folder, folder=True))
        journal = Journal(folder, force, resume, seed)
        frames = stack.enter_context(open_given(dataset, encoder))
        flags = {"algo": algo, "her": her, "steps": steps, "minutes": minutes, "eval_episodes": episodes}
        chosen = resolve_for(frames or encoder, env, config, settings, journal.settings, agent=flags)
        budget, replacing = agent_budget(chosen.agent), force or journal.resumed
        given = "--encoder" if encoder is not None else "--dataset" if frames else None

        # Every output is checked now, so that no stage's work is lost to a later one's refusal. Until a replacement
        # has begun, the agent in the folder is the one to be replaced.
        ours = not journal.forced or bool(AGENT_FILES.ours(home / UNFINISHED))
        stage = stack.enter_context(AgentStage(home, journal.forced, journal.has_begun("agent") and ours, demos))
        journal.check(chosen, given, sources_fingerprint(dataset), bool(demos), not stage.earlier)
        # An earlier agent keeps its encoder beside it until it is replaced.
        draft = folder / UNFINISHED / ENCODER if journal.forced and stage.output.path != home else beside
        if journal.has_begun("agent") and not draft.exists():
            # Format 1 replaced the encoder first.
            draft = beside
        if given is None:
            OutputFolder(folder / "dataset", DATASET_FILES, journal.forced, journal.resumed)
        if encoder is None or journal.replaces_encoder:
            for path in {beside, draft}:
                check_encoder_free(path, journal.forced, journal.has_begun("encoder"))
        if video is not None:
            check_video(Path(video), replacing)
        pick_device(device)
        pool = stack.enter_context(EnvPool(chosen.env, chosen.workers))
        if frames:
            _check_cameras(frames, pool)
        encoders = stage.check(pool, encoder, chosen, settings, budget, journal.seed)
        journal.begin(msgspec.structs.replace(chosen, workers=len(pool)), budget, pool.env_steps)

        result, origin = Run(folder), None
        if encoders is None:
            if frames is None:
                frames = Dataset(recorded := _collect(pool, folder / "dataset", chosen, budget, journal))
                result = replace(result, dataset=recorded)
            stack.enter_context(in_use(*frames.folders))
            origin = origin_of(frames, given is None, chosen, budget)
            if not stop_requested():
                encoders = _train_encoder(origin, draft, budget, journal, device)
                result = replace(result, encoder=encoders, picture=picture_path(encoders))
        elif journal.replaces_encoder:
            _remove_encoder(beside, encoders)
        result = replace(result, env_steps=journal.env_steps)

        if encoders is not None and not stop_requested():
            journal.enter("agent")
            if stage.output.path == home:
                journal.note_replaced()

            def follow(*_: object) -> None:
                if origin and stage.output.path == home:
                    _follow_agent(home / ENCODER, beside)

            more = {"later_evaluations": 1, "interim": follow, "origin": origin}
            trained, count = stage.train(
                pool, encoders, chosen, budget, journal.env_steps, journal.seed, device, **more
            )
            follow()
            result = replace(result, encoder=trained.agent / ENCODER)
            if trained.agent == home:
                journal.note_replaced()
                if origin:
                    _drop_draft(draft, beside)
                    result = replace(result, encoder=beside, picture=picture_path(beside))
            result = _scored(result, trained, pool, episodes or count, journal.seed, budget, video, replacing)
        if origin and result.encoder:
            scores = [each.info.statistics.val_psnr for each in load_encoders(result.encoder).values()]
            result = replace(result, val_psnr=fmean(scores))
    return replace(result, seconds=budget.elapsed, interrupted=stop_requested(), timing=pool.timing)


def _scored(
    result: Run,
    trained: TrainedAgent,
    pool: EnvPool,
    episodes: int,
    seed: int,
    budget: Budget,
    video: PathLike | None,
    force: bool,
) -> Run:
    # Better a little late than with no score at all.
    closing, overtime = Budget(seconds=max(0.0, budget.seconds_left)), 5 + 0.05 * budget.seconds
    agent, before = load_agent(trained.agent), pool.env_steps
    scored = evaluate_on(pool, agent, episodes, seed, closing, video, force, overtime)
    shared = ("mean_return", "std_return", "cut_episodes", "success_rate", "uses_images", "video")
    return replace(
        result,
        **{name: getattr(scored, name) for name in shared},
        **{name: getattr(trained, name) for name in ("agent", "curve", "time_split", "rounds", "env_steps")},
        returns=tuple(scored.returns),
        eval_steps=trained.eval_steps + pool.env_steps - before,
    )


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
    charge(budget, begun, trained.seconds)
    return trained.encoder


def _remove_encoder(path: Path, given: Mapping[str, Encoder]) -> None:
    """An earlier run's would pass for the new agent's. The earlier agent has its own copy."""
    if path.resolve() not in [Path(each.name).resolve() for each in given.values()]:
        path.unlink(missing_ok=True)
        picture_path(path).unlink(missing_ok=True)


def _follow_agent(own: Path, path: Path) -> None:
    """Keep the run's encoder that of the kept policy, as any other would mislead beside model.zip."""
    if not path.exists() or fingerprint(own) != fingerprint(path):
        copy_file(own, path)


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
