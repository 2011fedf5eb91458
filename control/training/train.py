"""From a borrowed pool and encoders to a trained agent."""

import copy
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ...ae.device import pick_device, torch_threads
from ...ae.outside.standardise import standardise
from ...ae.snapshot import load_snapshot, random_state, set_random_state
from ...ae.store import Encoders, encoders_for, load_encoders
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool
from ...data.realtime.guard import Timing
from ...data.schema import ACHIEVED
from ...data.system.budget import Budget, stop_requested
from ...data.system.progress import say
from ...data.system.resources import keep_freed_memory, usable_cores
from ..agent.agent import Interface
from ..agent.policy_input import PolicyInput
from ..agent.store import CHECKPOINT, CURVE, Header, encoder_path, start_folder
from ..config.settings import Algo, Settings
from ..learners.build import build_learner, choose_algorithm, replay_settings
from ..learners.learner import Learner
from ..realtime.client import ActorClient
from ..replay.hindsight import Hindsight, goal_reward
from ..replay.recordings import prefill
from ..replay.replay import Replay, Source
from .agent_trainer import AgentTrainer, Interim
from .checks import capacity
from .collector import PoolCollector
from .evaluator import Evaluator
from .refresh import Origin, Refresher
from .schedule import EvalSchedule

# Small networks gain nothing from more.
_MOST_THREADS = 4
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


def build_replay(
    pool: EnvPool, inputs: PolicyInput, settings: Settings, algo: Algo, seed: int, most_rows: float = math.inf
) -> Replay:
    section, agent, hindsight = replay_settings(settings, algo), settings.agent, None
    scale = section and section.reward_scale
    if agent.her:
        reward, vectors = goal_reward(inputs, pool.goal_rewards), ACHIEVED in inputs.schema.sensors  # pyright: ignore[reportArgumentType]
        hindsight = Hindsight(inputs.goal_size, reward, agent.her_strategy, agent.her_share, vectors, gap=True)
        # The likeness of two pictures has no unit.
        scale = scale or (None if vectors else 1.0)
    return Replay(
        int(min(capacity(settings, algo), most_rows)), len(pool), pool.actions.axes, inputs, scale, hindsight, seed
    )


def _prefill(
    replay: Replay, pool: EnvPool, settings: Settings, algo: Algo, demos: Dataset | None, origin: Origin | None
) -> float:
    """Start the replay with the demonstrations, or else the run's own recording. Returns the decisions to learn for."""
    section, her = replay_settings(settings, algo), settings.agent.her
    if section and demos:
        prefill(replay, demos, pool.actions, pool.recipe, Source.DEMONSTRATION, with_rewards=not her)
        say(f"The replay starts with {len(replay):,} recorded transitions.")
        return _DEMO_DECISIONS / section.updates_per_step
    # A recording has no infos, which a goal's reward may need.
    if section and origin and origin.played and not her and len(origin.frames) < section.buffer_size // 4:
        prefill(replay, origin.frames, pool.actions, pool.recipe, Source.RANDOM)
        return len(replay) - section.learning_starts
    return 0


def _pretrain(learner: Learner, replay: Replay, decisions: float, allowed: Budget) -> None:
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
    demos: Dataset | None = None,
    earlier: Header | None = None,
    later_evaluations: int = 0,
    interim: Interim | None = None,
    origin: Origin | None = None,
) -> tuple[TrainedAgent, int]:
    """Train what `check_training` has passed. Also returns how many episodes each later evaluation has time for.

    `earlier` is the header in a folder whose checkpoint is to be resumed. With an `origin`, the encoders are the
    run's own: the agent also learns from their recording, and they are refreshed as it goes.
    """
    # A resumed replay has the rows of this many envs, however many cores there are then.
    settings, chosen, before = replace(settings, workers=len(pool)), pick_device(device), pool.env_steps
    saved = load_snapshot(folder / CHECKPOINT) if earlier else {}
    algo = saved["identity"]["algorithm"] if saved else choose_algorithm(settings, pool.actions, demos is not None)
    round, agent = saved.get("round", 1), settings.agent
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
        replay = build_replay(pool, inputs, settings, algo, seed)
        learner = build_learner(settings, algo, inputs.size, pool.actions, len(pool), seed, chosen)
        refresher = Refresher(replay, learner, encoders, round, origin, settings.run, folder, seed)
        if pool.recipe.realtime:
            collector = stack.enter_context(ActorClient(collector, interface, learner, agent.realtime_noise, seed))
        schedule = EvalSchedule(budget, collector, agent.evaluations, agent.checkpoint_seconds)
        evaluator = Evaluator(collector, schedule, agent.eval_episodes, seed, later_evaluations)
        trainer = AgentTrainer(evaluator, replay, learner, folder, interface, refresher, algo, interim)
        start_folder(folder, interface, None if saved else encoders, settings, seed)
        if saved:
            trainer.resume(saved)
            saved.clear()
        else:
            decisions = _prefill(replay, pool, settings, algo, demos, origin)
            allowed = Budget(seconds=(1 if demos else _PRETRAIN_SHARE) * budget.seconds)
            _pretrain(learner, replay, min(decisions, budget.steps), allowed)
        others, start = pool.env_steps - collector.steps, _clocks(pool)
        collector.waiting_seconds = replay.encoding_seconds = 0.0
        trainer.run("train-agent")
    seconds, own, envs = (_clocks(pool) - start).tolist()
    spent = replay.encoding_seconds + refresher.seconds, collector.waiting_seconds, evaluator.seconds
    split = TimeSplit(seconds - sum(spent), *spent, envs, (own + envs) / (seconds * usable_cores()))
    steps = measuring + collector.steps, pool.env_steps - collector.steps - others
    result = trainer.best.score, *steps, budget.elapsed, split, stop_requested(), pool.timing, refresher.round
    return TrainedAgent(folder, folder / CURVE, *result), evaluator.episodes()
