"""`latentpilot run`: collect, train an encoder, train an agent and evaluate it, within one budget."""

import itertools
import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ...ae.device import pick_device
from ...ae.store import Encoders
from ...ae.training.train import picture_path, train_encoder
from ...ae.training.trainer import training_threads
from ...data.checks.examine import check_start
from ...data.dataset.reader import Dataset, is_dataset
from ...data.dataset.record import record
from ...data.dataset.shard import DATASET_FILES
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.realtime.guard import Timing
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import ENCODER_MARK, UNFINISHED, OutputFolder, PathLike, check_file_free
from ..agent.store import AGENT_FILES, CURVE, load_agent, resumable
from ..agent.video import check_video
from ..config.resolve import Overrides, resolve_after
from ..config.settings import Settings
from ..config.stage_budget import ae_share, agent_budget, collect_share
from ..training.train import Origin, TimeSplit, check_training, train_on
from .evaluate import evaluate_on
from .journal import Journal, open_journal
from .train_agent import resolve_for

_ENCODER = "encoder.safetensors"


@dataclass(frozen=True)
class Run:
    """What a run wrote and scored. Stages that were given, or not reached, are None.

    `encoder` is that of the first round. The agent's folder has the one that the agent acts on.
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
    demos: PathLike | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    episodes: int | None = None,
    video: PathLike | None = None,
    seed: int = 0,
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
        journal = stack.enter_context(open_journal(folder, resume))
        frames = stack.enter_context(open_frames(dataset)) if dataset is not None else None
        flags = {"algo": algo, "her": her, "steps": steps, "minutes": minutes, "eval_episodes": episodes}
        chosen = resolve_run(env, frames, encoder, config, settings, journal.settings, agent=flags)
        budget, resume, force = agent_budget(chosen.agent), journal.resumed, force or journal.forced
        given = "--encoder" if encoder is not None else "--dataset" if frames else None
        journal.check(chosen, given)
        # Every output is checked now, so that no stage's work is lost to a later one's refusal.
        OutputFolder(folder / "agent", AGENT_FILES, force, resume)
        if given is None:
            OutputFolder(folder / "dataset", DATASET_FILES, force, resume)
        pick_device(device)
        pool = stack.enter_context(EnvPool(chosen.env, chosen.workers))
        check_training(pool, chosen, demos is not None)
        if video is not None:
            check_video(Path(video), force or resume)
        if encoder is None:
            check_file_free(folder / _ENCODER, force or resume, ENCODER_MARK)
        if chosen.checks:
            check_start(pool, seed)
        journal.begin(msgspec.structs.replace(chosen, workers=len(pool)), given, seed, force, budget, pool.env_steps)
        result, origin = Run(), None
        if encoder is None:
            result, origin = _learn_to_see(pool, frames, folder, chosen, budget, journal, device)
            encoder = result.encoder
        result = replace(result, env_steps=journal.env_steps)
        if encoder is not None and not stop_requested():
            rest = Budget(chosen.agent.steps and max(1, chosen.agent.steps - journal.env_steps), budget.seconds_left)
            # Until a replacement has begun, the agent in the folder is the one to be replaced.
            carry_on = journal.enter("agent") and (not journal.forced or (folder / "agent" / UNFINISHED).exists())
            with OutputFolder(folder / "agent", AGENT_FILES, force, carry_on) as output:
                earlier = resumable(output.path) if carry_on else None
                trained, count = train_on(
                    pool, encoder, output.path, chosen, rest, journal.seed, device, demos, earlier, 1, origin=origin
                )
            if not stop_requested():
                journal.note_replaced()
            budget.spend(budget.seconds_left - rest.seconds_left if math.isfinite(budget.seconds) else 0)
            # Better a little late than with no score at all.
            closing, overtime = Budget(seconds=max(0.0, budget.seconds_left)), 5 + 0.05 * budget.seconds
            agent, before = load_agent(output.path), pool.env_steps
            scored = evaluate_on(
                pool, agent, episodes or count, journal.seed, closing, video, force or resume, overtime
            )
            shared = ("mean_return", "std_return", "success_rate", "uses_images", "video")
            result = replace(
                result,
                **{name: getattr(scored, name) for name in shared},
                returns=tuple(scored.returns),
                agent=output.path,
                curve=output.path / CURVE,
                env_steps=result.env_steps + trained.env_steps,
                eval_steps=trained.eval_steps + pool.env_steps - before,
                time_split=trained.time_split,
                rounds=trained.rounds,
            )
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


def _learn_to_see(
    pool: EnvPool,
    frames: Dataset | None,
    folder: Path,
    settings: Settings,
    budget: Budget,
    journal: Journal,
    device: str,
) -> tuple[Run, Origin]:
    result = Run()
    if frames is None:
        result = Run(dataset=_collect(pool, folder / "dataset", settings, budget, journal))
        frames = Dataset(result.dataset or folder)
    cameras = pool.schema.cameras
    if len(cameras) == len(frames.cameras) == 1:
        # A lone camera's name does not matter: imported frames cannot know what the env calls it.
        cameras = dict(zip(frames.cameras, cameras.values(), strict=True))
    frames.check_cameras(cameras, pool.recipe.id)
    ae, begun = ae_share(settings, budget), budget.elapsed
    origin = Origin(frames, result.dataset is not None, ae, training_threads())
    if stop_requested():
        return result, origin
    path = folder / _ENCODER
    if journal.is_past("encoder"):
        return replace(result, encoder=path, picture=picture_path(path)), origin
    carry_on = journal.enter("encoder")
    trained = train_encoder(frames, path, ae, seed=journal.seed, device=device, force=journal.forced, resume=carry_on)
    budget.spend(max(0.0, trained.seconds - (budget.elapsed - begun)))
    return replace(result, encoder=trained.encoder, picture=trained.picture, val_psnr=trained.val_psnr), origin


def _collect(pool: EnvPool, out: Path, settings: Settings, budget: Budget, journal: Journal) -> Path:
    if journal.is_past("dataset"):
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
