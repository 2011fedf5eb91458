"""One agent's training: learn, evaluate now and then, keep the best, and end within the budget."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from msgspec.structs import replace
from stable_baselines3.common.callbacks import BaseCallback

from ...ae.encoder import Encoder
from ...ae.snapshot import load_snapshot, save_snapshot
from ...ae.store import load_encoders
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool, env_seeds
from ...data.errors import LatentpilotError
from ...data.system.budget import Budget, Interval, stop_requested
from ...data.system.files import atomic
from ...data.system.progress import Progress, say
from ...data.system.resources import usable_cores
from ..agent.agent import Agent, Interface
from ..agent.play import ENDLESS, never_ends, play
from ..agent.store import CHECKPOINT, ENCODER, MODEL, Header, encoder_path, save_policy, start_folder
from ..config.settings import Settings
from ..pool_env import PoolVecEnv
from ..training.sensors import measure_sensors
from .algorithms import choose_algorithm, end_episodes, greedy_policy
from .checkpoint import is_finite, model_state, restore_model
from .demos import recall, study
from .feed import driven
from .logs import Logs
from .pace import Pace
from .readiness import build, check_goals, check_room, identity, same_encoder
from .rounds import Origin, Rounds
from .schedules import Schedules

# If the time is up and no episode has ever ended, this many steps show that it was not for lack of time.
_SUSPECT_STEPS = 1000

# Hears the number of each evaluation but the last, and the best return so far.
Interim = Callable[[int, float], None]


@dataclass(frozen=True)
class TimeSplit:
    """Seconds of the training process, which add up to its time; and what the envs used beside it, on other cores."""

    learner: float
    encoder: float
    waiting: float
    evaluation: float
    env_cpu: float
    cores_busy: float


class Session(BaseCallback):
    """Trains in stretches. Between them the pool plays evaluation episodes, so no second set of envs is needed.

    `earlier` is the header in a folder whose checkpoint is to be resumed. With an `origin`, the encoders are the
    run's own: the agent also learns from their recording, and they are refreshed as it goes.
    """

    def __init__(
        self,
        pool: EnvPool,
        encoders: Mapping[str, Encoder],
        settings: Settings,
        folder: Path,
        budget: Budget,
        seed: int,
        device: torch.device,
        later_evaluations: int = 0,
        demos: Dataset | None = None,
        earlier: Header | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__()
        self._pool, self._settings, self._folder, self._budget = pool, settings, folder, budget
        saved = load_snapshot(folder / CHECKPOINT) if earlier else None
        algo = choose_algorithm(settings, pool.actions, demos is not None)
        algo = settings.agent.algo or saved["identity"]["algorithm"] if saved else algo
        check_goals(pool, settings)
        self._identity = identity(pool, settings, algo)
        round = saved.get("round", 1) if saved else 1
        if earlier and saved:
            self._check_identity(saved["identity"])
            seed, given, encoders = earlier.seed, encoders, load_encoders(encoder_path(folder, round))
            if round == 1 and not all(same_encoder(given[key], encoder) for key, encoder in encoders.items()):
                raise LatentpilotError(f"{folder} was trained with another encoder. Its own is {folder / ENCODER}.")
        self.env = PoolVecEnv(pool, seed, with_info=settings.agent.her)
        schema = earlier.interface.schema if earlier else measure_sensors(self.env, seed, budget.steps)
        schema = replace(schema, goal_gap=settings.agent.her)
        self._interface = Interface(pool.recipe, schema, pool.actions, settings.agent.history)
        self._seeds = env_seeds(seed, "select", settings.agent.eval_episodes)
        self._venv, self._algorithm = build(self.env, schema, encoders, settings, algo, seed, device)
        check_room(pool, self._venv.policy_input.size, settings, algo, budget, folder)
        self._schedules = Schedules(self._algorithm, settings)
        self.rounds = Rounds(self._venv, self._algorithm, encoders, round, origin, settings, folder)
        self.pace = Pace(self.env, budget, len(self._seeds), later_evaluations)
        self._status, self._stretch, self._may_pause = "", 1, False
        self._finished, self._evaluation_seconds = False, 0.0
        self.kept_steps: int | None = None
        self.kept_return: float | None = None
        self._kept_training_return: float | None = None
        start_folder(folder, self._interface, None if saved else encoders, settings, seed)
        self._logs = Logs(folder, self.env, saved["logs"] if saved else ())
        self._algorithm.set_logger(self._logs.logger)
        if saved:
            self._restore(saved)
        elif demos is not None:
            study(self._algorithm, demos, self._venv.policy_input, pool, settings.agent, budget)
        elif origin and origin.played and not settings.agent.her:
            recall(self._algorithm, origin.frames, self._venv.policy_input, pool, budget)

    def train(self, interim: Interim | None = None) -> TimeSplit:
        evaluations, self._interval = (
            self._settings.agent.evaluations,
            Interval(self._settings.agent.checkpoint_seconds),
        )
        before, self.env.waiting_seconds = self._clocks(), 0.0
        noise, seed = self._settings.agent.realtime_noise, self._algorithm.seed or 0
        driver = driven(self.env, self._interface, self._folder / ENCODER, noise, seed)
        try:
            with driver, Progress("train-agent") as self._progress:
                while not (self._finished or stop_requested()):
                    self._algorithm.learn(2**62, self, log_interval=None, reset_num_timesteps=False)  # pyright: ignore[reportArgumentType]
                    end_episodes(self._algorithm)
                    last = self.pace.over() or self._stretch == evaluations
                    self._evaluate(last)
                    done, self._finished = self._stretch, last and not stop_requested()
                    self._stretch = min(done + 1, evaluations)
                    if not last:
                        self.rounds.consider(self._budget)
                    self._checkpoint()
                    if interim and not last and self.kept_return is not None:
                        interim(done, self.kept_return)
                self._progress.update(self.pace.used() if stop_requested() else 1.0, self._describe())
        except (LatentpilotError, FloatingPointError, ValueError) as error:
            if isinstance(error, FloatingPointError) or not is_finite(self._algorithm):
                raise self._diverged() from error
            if not isinstance(error, LatentpilotError) or not self._algorithm.num_timesteps:
                raise
            try:
                self._checkpoint()
            except (LatentpilotError, OSError):
                # The first error is the one to report, and the last checkpoint still stands.
                raise error from None
            raise LatentpilotError(
                f"{error}\nThe training so far is in {self._folder}; --resume carries on."
            ) from error
        finally:
            with suppress(OSError):
                self._logs.close(self.kept_steps)
        seconds, own, envs = (now - then for now, then in zip(self._clocks(), before, strict=True))
        parts = self._venv.encoding_seconds + self.rounds.seconds, self.env.waiting_seconds, self._evaluation_seconds
        return TimeSplit(seconds - sum(parts), *parts, envs, (own + envs) / (seconds * usable_cores()))

    def _clocks(self) -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), self._pool.cpu_seconds()

    def _check_identity(self, saved: Mapping[str, Any]) -> None:
        for name, value in self._identity.items():
            if saved.get(name, value) != value:
                was = f" ({saved[name]}, not {value})" if isinstance(value, str | int | float) else ""
                raise LatentpilotError(
                    f"{self._folder} was trained with another {name}{was}. Resume with the same one, or start again."
                )

    def _checkpoint(self) -> None:
        """One file holds all that resuming needs. Until an evaluation has chosen a policy, the latest is kept too."""
        if not is_finite(self._algorithm):
            raise FloatingPointError
        if self._kept_training_return is None and self.kept_return is None:
            self._keep(None, None)
        state = {
            "identity": self._identity,
            "model": model_state(self._algorithm),
            "env": self.env.state(),
            "pace": self.pace.state(),
            "logs": self._logs.rows,
            "kept": (self.kept_steps, self.kept_return, self._kept_training_return),
            "stretch": self._stretch,
            "round": self.rounds.number,
            "finished": self._finished,
        }
        with self._interval:
            save_snapshot(self._folder / CHECKPOINT, state)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        restore_model(self._algorithm, saved["model"])
        self.env.restore(saved["env"])
        self.pace.restore(saved["pace"])
        self.kept_steps, self.kept_return, self._kept_training_return = saved["kept"]
        used = self.pace.used()
        self._stretch = min(saved["stretch"], math.floor(used * self._settings.agent.evaluations) + 1)
        self._finished = saved["finished"] and self.pace.over()
        self._schedules.advance(used)
        say(f"Resuming after {self.env.env_steps:,} env steps.")

    def _diverged(self) -> LatentpilotError:
        kept = (self._folder / CHECKPOINT).exists()
        return LatentpilotError(
            "The loss is no longer a number. Try a lower learning rate. "
            + (f"The last good checkpoint and the best agent are in {self._folder}." if kept else "Nothing was kept.")
        )

    def _on_rollout_start(self) -> None:
        # Pausing later in a rollout would throw it away.
        self._may_pause = True
        if self._interval.due():
            self._checkpoint()

    def _on_step(self) -> bool:
        used = self.pace.used()
        if self._schedules.advance(used):
            self._take_stock()
        self._progress.update(used, f"{self.env.env_steps:,} steps{self._status}")
        pause = self._may_pause and used >= self._stretch / self._settings.agent.evaluations
        self._may_pause = False
        return not (pause or self.pace.over())

    def _take_stock(self) -> None:
        if not is_finite(self._algorithm):
            raise FloatingPointError
        self.pace.note_training(self._logs.recent())
        self._logs.write(self._budget.elapsed)
        self._status = self._describe().partition(" steps")[2]
        if not self.env.episodes and self._pool.time_limit is None and self.n_calls >= ENDLESS:
            raise never_ends(self._pool, self.env.env_steps // len(self._pool))

    def _describe(self) -> str:
        scores = (("return", self._logs.recent_return()), ("best evaluation", self.kept_return))
        text = f"{self.env.env_steps:,} steps" + "".join(f", {name} {x:.1f}" for name, x in scores if x is not None)
        return text if (success := self._logs.recent_success()) is None else f"{text}, success {success:.0%}"

    def _evaluate(self, last: bool) -> None:
        if not is_finite(self._algorithm):
            raise FloatingPointError
        seeds, budget = self._seeds[: self.pace.episodes_per_evaluation()], self.pace.evaluation_budget(last)
        agent = Agent(self._interface, self.rounds.encoders, greedy_policy(self._algorithm, self._pool.actions))
        steps_before = self._pool.env_steps
        episodes = play(self._pool, agent, seeds, budget)
        steps, recent = self._pool.env_steps - steps_before, self._logs.recent_return()
        self.pace.note_evaluation(episodes, steps, budget.elapsed)
        self._evaluation_seconds += budget.elapsed
        if len(episodes) == len(seeds):
            self._logs.write(self._budget.elapsed, episodes)
            returns = [episode.total_reward for episode in episodes]
            score, error = fmean(returns), pstdev(returns) / math.sqrt(len(returns))
            # Where so few episodes cannot tell two policies apart, the one that has learned longer is the better bet.
            if self.kept_return is None or score + error >= self.kept_return:
                self._keep(score, recent)
        elif recent is not None and (self._kept_training_return is None or recent >= self._kept_training_return):
            # With no time to evaluate, the training return is the best evidence that there is.
            self._keep(None, recent)
        unbroken = max(steps, self.env.env_steps // self._settings.agent.evaluations) // len(self._pool)
        if (
            last
            and unbroken > _SUSPECT_STEPS
            and not (self._pool.episodes or self._pool.time_limit or stop_requested())
        ):
            raise never_ends(self._pool, unbroken)

    def _keep(self, score: float | None, training_return: float | None) -> None:
        policy = greedy_policy(self._algorithm, self._pool.actions)
        save_policy(self._folder, policy, self.env.env_steps, self.rounds.number)
        with atomic(self._folder / MODEL) as temporary:
            self._algorithm.save(temporary)
        self.kept_steps, self.kept_return, self._kept_training_return = self.env.env_steps, score, training_return
