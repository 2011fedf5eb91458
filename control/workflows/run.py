"""`latentpilot run`: collect, train an encoder, train an agent and evaluate it, within one budget."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ...ae.device import pick_device
from ...ae.settings import AeSettings
from ...ae.store import Encoders
from ...ae.train import train_encoder
from ...data.budget import Budget, stop_gently, stop_requested
from ...data.collect import record
from ...data.dataset import Dataset
from ...data.envs.checks import check_start
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.files import OutputFolder, PathLike, check_file_free
from ...data.shard import DATASET_FILES
from ..agent_files import AGENT_FILES, load_agent
from ..learning.algorithms import choose_algorithm
from ..resolve import Overrides, resolve_after
from ..settings import Settings
from ..video import check_video
from .evaluate import evaluate_on
from .train_agent import agent_budget, resolve_for, train_on

# Collection takes at most this share of a step budget.
_COLLECTED_STEPS = 0.2
_MOST_AE_SECONDS = 150.0


@dataclass(frozen=True)
class Run:
    """What a run wrote and scored. Stages that were given, or not reached, are None."""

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
    env_steps: int = 0
    eval_steps: int = 0
    seconds: float = 0.0
    interrupted: bool = False


@stop_gently()
def run(
    env: str,
    out: PathLike | None = None,
    *,
    dataset: PathLike | None = None,
    encoder: Encoders | None = None,
    algo: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    episodes: int | None = None,
    video: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Run:
    """Go from an env to a scored agent. With neither `steps` nor `minutes`, it takes five minutes.

    `dataset` skips collection, and `encoder` skips the autoencoder too. `out` defaults to a new folder in runs/.
    """
    if dataset is not None and encoder is not None:
        raise LatentpilotError("An encoder needs no dataset. Give one of --dataset and --encoder.")
    frames = Dataset(dataset) if dataset is not None else None
    flags = {"algo": algo, "steps": steps, "minutes": minutes, "eval_episodes": episodes}
    if encoder is None:
        chosen = resolve_after(frames.recipe if frames else None, env, config, settings, agent=flags)
    else:
        chosen = resolve_for(encoder, env, config, settings, agent=flags)
    budget, folder = agent_budget(chosen.agent), Path(out) if out is not None else _new_folder(env)
    # Every output is checked now, so that no stage's work is lost to a later one's refusal.
    output = OutputFolder(folder / "agent", AGENT_FILES, force)
    if encoder is None and frames is None:
        OutputFolder(folder / "dataset", DATASET_FILES, force)
    pick_device(device)
    with EnvPool(chosen.env, chosen.workers) as pool:
        choose_algorithm(chosen, pool.actions)
        if video is not None:
            check_video(Path(video), force)
        if encoder is None:
            check_file_free(folder / "encoder.safetensors", force)
        if chosen.checks:
            check_start(pool, seed)
        result = Run(env_steps=pool.env_steps)
        if encoder is None:
            result = _learn_to_see(pool, frames, folder, chosen, budget, seed, device, force)
            encoder = result.encoder
        if encoder is not None and not stop_requested():
            rest = Budget(chosen.agent.steps and max(1, chosen.agent.steps - result.env_steps), budget.seconds_left)
            trained, count = train_on(pool, encoder, output, chosen, rest, seed, device, later_evaluations=1)
            # Better a little late than with no score at all.
            closing, overtime = Budget(seconds=max(0.0, budget.seconds_left)), 5 + 0.05 * budget.seconds
            scored = evaluate_on(
                pool, load_agent(trained.agent), episodes or count, seed, closing, video, force, overtime
            )
            shared = ("mean_return", "std_return", "success_rate", "uses_images", "video")
            result = replace(
                result,
                **{name: getattr(scored, name) for name in shared},
                returns=tuple(scored.returns),
                agent=trained.agent,
                curve=trained.curve,
                env_steps=result.env_steps + trained.env_steps,
            )
        eval_steps = pool.env_steps - result.env_steps
    return replace(result, eval_steps=eval_steps, seconds=budget.elapsed, interrupted=stop_requested())


def _learn_to_see(
    pool: EnvPool,
    frames: Dataset | None,
    folder: Path,
    settings: Settings,
    budget: Budget,
    seed: int,
    device: str,
    force: bool,
) -> Run:
    result = Run()
    if frames is None:
        count = int(min(settings.collect.frames, max(2, _COLLECTED_STEPS * budget.steps / pool.recipe.repeat)))
        seconds = settings.run.collect_share * budget.seconds if math.isfinite(budget.seconds) else None
        collected = record(pool, folder / "dataset", count, seconds=seconds, seed=seed, force=force)
        frames, result = Dataset(collected.dataset), Run(dataset=collected.dataset)
    cameras = pool.schema.cameras
    if len(cameras) == len(frames.cameras) == 1:
        # A lone camera's name does not matter: imported frames cannot know what the env calls it.
        cameras = dict(zip(frames.cameras, cameras.values(), strict=True))
    frames.check_cameras(cameras, pool.recipe.id)
    result = replace(result, env_steps=pool.env_steps)
    if stop_requested():
        return result
    path = folder / "encoder.safetensors"
    trained = train_encoder(frames, path, _ae_settings(settings, budget), seed=seed, device=device, force=force)
    return replace(result, encoder=trained.encoder, picture=trained.picture, val_psnr=trained.val_psnr)


def _ae_settings(settings: Settings, budget: Budget) -> AeSettings:
    ae = settings.ae
    if not math.isfinite(budget.seconds):
        return ae if ae.steps or ae.minutes else msgspec.structs.replace(ae, steps=settings.run.ae_steps)
    seconds = min(settings.run.ae_share * budget.seconds, _MOST_AE_SECONDS)
    if ae.steps or ae.minutes:
        seconds = min(60 * (ae.minutes or math.inf), budget.seconds_left / 2)
    return msgspec.structs.replace(ae, minutes=max(seconds, 0.01) / 60)


def _new_folder(env: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", env.rpartition(":")[2])
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
