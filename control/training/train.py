"""From a borrowed pool and encoders to a trained agent, after checking that it can be done."""

import copy
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...ae.device import pick_device, torch_threads
from ...ae.outside.standardise import standardise
from ...ae.snapshot import load_snapshot, random_state, set_random_state
from ...ae.store import Encoders, encoders_for, load_encoders
from ...ae.training.calibrate import spread_over
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.realtime.guard import Timing
from ...data.schema import ACHIEVED
from ...data.system.budget import Budget, stop_requested
from ...data.system.files import PathLike, as_paths
from ...data.system.progress import say
from ...data.system.resources import check_disk, check_memory, keep_freed_memory, usable_cores
from ..agent.agent import Interface
from ..agent.policy_input import PolicyInput
from ..agent.store import CHECKPOINT, CURVE, Header, encoder_path, start_folder
from ..config.settings import Algo, Settings, section_name
from ..learners.build import build_learner, choose_algorithm, replay_settings
from ..learners.learner import Learner
from ..realtime.client import ActorClient
from ..replay.frames import compress
from ..replay.hindsight import Hindsight, goal_reward
from ..replay.recordings import observations, prefill
from ..replay.replay import Replay, Source
from .agent_trainer import AgentTrainer
from .checkpoint import check_identity, identity
from .collector import PoolCollector
from .env_trainer import Interim
from .refresh import NEW_FRAMES, Origin, Refresher

# Small networks gain nothing from more.
_MOST_THREADS = 4
# No env is faster than this through a pool, so a time budget bounds the replay.
_MOST_DECISIONS_A_SECOND = 2000
# Beside each input: the step and the links. For goals, a small info too.
_ROW_BYTES, _INFO_BYTES = 80, 100
# Memory: the replay, and a checkpoint that is being read. Disk: a checkpoint, and its successor.
_COPIES = 2
_OTHER_FILES = 10e6
# Decisions' worth of updates on the demonstrations alone, before the first step.
_DEMO_DECISIONS = 1000
# Catching up with a run's own recording takes at most this share of the time, and looks at the clock this often.
_PRETRAIN_SHARE, _PRETRAIN_DECISIONS = 0.05, 25


@dataclass(frozen=True)
class TimeSplit:
    """Seconds of the training process, which add up to its time; and what the envs used beside it, on other cores."""

    learner: float
    encoder: float
    waiting: float
    evaluation: float
    env_cpu: float
    cores_busy: float


@dataclass(frozen=True)
class TrainedAgent:
    """`best_return` is from the episodes that chose the agent, whose `eval_steps` are not among `env_steps`."""

    agent: Path
    curve: Path
    best_return: float | None
    env_steps: int
    eval_steps: int
    seconds: float
    time_split: TimeSplit
    interrupted: bool
    timing: Timing | None = None
    rounds: int = 1


def check_training(pool: EnvPool, settings: Settings, demos: bool, resumed: Path | None = None) -> Algo:
    """Refuse what cannot be trained, or carried on from the checkpoint in `resumed`. Nothing is written."""
    saved = load_snapshot(resumed / CHECKPOINT) if resumed and (resumed / CHECKPOINT).exists() else None
    return _check(pool, settings, demos, saved, resumed)


def _check(pool: EnvPool, settings: Settings, demos: bool, saved: Any, folder: Path | None) -> Algo:
    algo, schema, env = choose_algorithm(settings, pool.actions, demos), pool.schema, pool.recipe.id
    if settings.agent.her and not schema.goals:
        advice = f"Its inputs are {', '.join(schema.keys)}."
        if schema.rendered:
            advice = "Behind a rendered frame they must be asked for: --observe achieved_goal --observe desired_goal"
        raise LatentpilotError(
            f"--her needs achieved_goal and desired_goal, of one shape, among the inputs of {env}. {advice}"
        )
    if settings.agent.her and ACHIEVED in schema.sensors and not pool.computes_reward:
        raise LatentpilotError(f"--her needs {env} to have compute_reward(achieved_goal, desired_goal, info).")
    if saved and folder:
        algo = settings.agent.algo or saved["identity"]["algorithm"]
        check_identity(saved["identity"], identity(pool, settings, algo), folder)
    return algo


def build_replay(
    pool: EnvPool, inputs: PolicyInput, settings: Settings, algo: Algo, budget: Budget, seed: int
) -> tuple[Replay, int]:
    """Also returns the rows that it can come to hold within this budget. It is refused if they outgrow the memory."""
    section, agent, hindsight = replay_settings(settings, algo), settings.agent, None
    # An on-policy algorithm needs its rollout, and a refresh the agent's frames.
    capacity = (
        section.buffer_size if section else max(3 * getattr(settings, section_name(algo)).rollout, 4 * NEW_FRAMES)
    )
    rate = (pool.recipe.realtime and pool.recipe.hz) or _MOST_DECISIONS_A_SECOND
    rows = math.ceil(min(capacity, budget.steps / pool.recipe.repeat, rate * budget.seconds))
    check_memory(
        _COPIES * rows * _row_bytes(inputs, settings),
        f"A replay of {rows:,} decisions, with its checkpoints,",
        _smaller(algo, settings),
    )
    scale = section and section.reward_scale
    if agent.her:
        reward, vectors = goal_reward(inputs, pool.goal_rewards), ACHIEVED in inputs.schema.sensors  # pyright: ignore[reportArgumentType]
        hindsight = Hindsight(
            inputs.goal_size, reward, agent.her_strategy, agent.her_share, vectors, inputs.schema.goal_gap
        )
        # The likeness of two pictures has no unit.
        scale = scale or (None if vectors else 1.0)
    return Replay(capacity, len(pool), pool.actions.axes, inputs, scale, hindsight, seed), rows


def _row_bytes(inputs: PolicyInput, settings: Settings) -> int:
    return np.dtype(inputs.dtype).itemsize * inputs.size + _ROW_BYTES + _INFO_BYTES * settings.agent.her


def _smaller(algo: Algo, settings: Settings) -> str:
    return f"Make the replay smaller with --set {section_name(algo)}.buffer_size=N." * bool(
        replay_settings(settings, algo)
    )


def _check_disk(
    folder: Path, inputs: PolicyInput, rows: int, settings: Settings, algo: Algo, frames: Dataset | None
) -> None:
    """`frames` are like those that the replay will keep, if it keeps any."""
    needed, advice = _COPIES * rows * _row_bytes(inputs, settings) + _OTHER_FILES, _smaller(algo, settings)
    if frames:
        sample = compress(inputs.shrink(observations(frames, inputs.schema, spread_over(np.arange(len(frames)), 16))))
        needed += min(rows * sum(map(len, sample)) / len(sample), settings.run.frames_mb << 20)
        advice += " Keep fewer frames with --set run.frames_mb=N, or none with --set run.rounds=1."
    # What a resumed training has written is part of that.
    written = sum(path.stat().st_size for path in folder.glob("*") if path.is_file())
    check_disk(
        folder, needed - written, f"The agent, with {'its frames and ' * bool(frames)}its checkpoints,", advice.strip()
    )


def _prefill(
    replay: Replay, pool: EnvPool, settings: Settings, algo: Algo, demos: Sequence[PathLike], origin: Origin | None
) -> float:
    """Start the replay with the demonstrations, or else the run's own recording. Returns the decisions to learn for."""
    section, her = replay_settings(settings, algo), settings.agent.her
    if section and demos:
        with open_frames(*demos) as dataset:
            if len(dataset) >= section.buffer_size // 2 * pool.recipe.repeat:
                raise LatentpilotError(f"{dataset} has too many transitions for the replay; raise its buffer_size.")
            prefill(replay, dataset, pool.actions, pool.recipe, Source.DEMONSTRATION, with_rewards=not her)
            if not len(replay):
                raise LatentpilotError(f"{dataset} has no actions with rewards.")
        say(f"The replay starts with {len(replay):,} recorded transitions.")
        return _DEMO_DECISIONS / section.updates_per_step
    # A recording has no infos, which a goal's reward may need.
    if section and origin and origin.played and not her and len(origin.frames) < section.buffer_size // 4:
        prefill(replay, origin.frames, pool.actions, pool.recipe, Source.RANDOM)
        return len(replay) - section.learning_starts
    return 0


def pretrain(learner: Learner, replay: Replay, decisions: float, allowed: Budget) -> None:
    for _ in range(int(decisions / _PRETRAIN_DECISIONS)):
        if allowed.seconds_left < 0 or stop_requested():
            break
        learner.update(learner.sample(replay, _PRETRAIN_DECISIONS))


def _clocks(pool: EnvPool) -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time(), pool.cpu_seconds()])


def train_on(
    pool: EnvPool,
    encoder: Encoders,
    folder: Path,
    settings: Settings,
    budget: Budget,
    seed: int,
    device: str,
    demos: PathLike | Sequence[PathLike] | None = None,
    earlier: Header | None = None,
    later_evaluations: int = 0,
    interim: Interim | None = None,
    origin: Origin | None = None,
) -> tuple[TrainedAgent, int]:
    """Train in a borrowed pool. Also returns how many episodes each later evaluation has time for.

    `earlier` is the header in a folder whose checkpoint is to be resumed. With an `origin`, the encoders are the
    run's own: the agent also learns from their recording, and they are refreshed as it goes.
    """
    # A resumed replay has the rows of this many envs, however many cores there are then.
    settings, chosen, before = replace(settings, workers=len(pool)), pick_device(device), pool.env_steps
    saved = load_snapshot(folder / CHECKPOINT) if earlier else {}
    algo, round, agent = _check(pool, settings, bool(demos), saved, folder), saved.get("round", 1), settings.agent
    encoders, seed = encoders_for(pool.schema.cameras, encoder, pool.recipe.id), earlier.seed if earlier else seed
    keep_freed_memory()
    encoders = load_encoders(encoder_path(folder, round)) if earlier else standardise(encoders, pool, seed, budget)
    measuring = pool.env_steps - before
    budget.steps = max(1, budget.steps - measuring)
    with ExitStack() as stack:
        # Stable-Baselines3 seeds the global generators, which are the caller's too.
        stack.callback(set_random_state, random_state())
        # The workers have a core each, where there are that many; the learner gets what is left.
        stack.enter_context(torch_threads(min(_MOST_THREADS, max(1, usable_cores() - len(pool)))))
        collector = PoolCollector(pool, seed, with_info=agent.her)
        schema = earlier.interface.schema if earlier else collector.measure_sensors(budget.steps)
        interface = Interface(pool.recipe, replace(schema, goal_gap=agent.her), pool.actions, agent.history)
        on_device = {key: each.to(chosen) for key, each in copy.deepcopy(encoders).items()}
        inputs = PolicyInput(interface.schema, on_device, pool.actions.space, agent.history)
        replay, rows = build_replay(pool, inputs, settings, algo, budget, seed)
        learner = build_learner(settings, algo, inputs.size, pool.actions, len(pool), seed, chosen)
        refresher = Refresher(replay, learner, encoders, round, origin, settings.run, folder, seed)
        _check_disk(folder, inputs, rows, settings, algo, origin.frames if origin and replay.frames else None)
        if pool.recipe.realtime:
            collector = stack.enter_context(ActorClient(collector, interface, learner, agent.realtime_noise, seed))
        parts = {"interface": interface, "refresher": refresher, "identity": identity(pool, settings, algo)}
        timing = {"folder": folder, "budget": budget, "seed": seed, "later_evaluations": later_evaluations}
        trainer = AgentTrainer(collector, replay, learner, agent, interim=interim, **parts, **timing)
        start_folder(folder, interface, None if saved else encoders, settings, seed)
        if saved:
            trainer.resume(saved)
            saved.clear()
        else:
            decisions = _prefill(replay, pool, settings, algo, as_paths(demos), origin)
            allowed = Budget(seconds=(1 if demos else _PRETRAIN_SHARE) * budget.seconds)
            pretrain(learner, replay, min(decisions, budget.steps), allowed)
        others, start = pool.env_steps - collector.steps, _clocks(pool)
        collector.waiting_seconds = replay.encoding_seconds = 0.0
        trainer.run("train-agent")
    seconds, own, envs = (_clocks(pool) - start).tolist()
    spent = replay.encoding_seconds + refresher.seconds, collector.waiting_seconds, trainer.evaluation_seconds
    split = TimeSplit(seconds - sum(spent), *spent, envs, (own + envs) / (seconds * usable_cores()))
    steps = measuring + collector.steps, pool.env_steps - collector.steps - others
    result = trainer.best.score, *steps, budget.elapsed, split, stop_requested(), pool.timing, refresher.round
    return TrainedAgent(folder, folder / CURVE, *result), trainer.cost.episodes()
