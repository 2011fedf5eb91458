"""One agent's training: learn, evaluate now and then, keep the best, and end within the budget."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import ConstantSchedule

from ...ae.encoder import Encoder
from ...data.budget import Budget, stop_requested
from ...data.envs.pool import EnvPool, env_seeds
from ...data.errors import LatentpilotError
from ...data.files import atomic
from ...data.progress import Progress
from ..agent import Agent, Interface
from ..agent_files import MODEL, save_policy, start_folder
from ..play import ENDLESS, never_ends, play
from ..policy import Policy
from ..pool_env import PoolVecEnv
from ..settings import Settings
from ..vec_encode import VecEncode
from .algorithms import build_model, greedy_policy
from .logs import Logs
from .sac import FastSAC

_LOG_ROWS = 200
# A small budget must not all go to random play.
_MOST_WARM_UP = 0.2
# Shares of a time budget: what one evaluation should cost, and the most that is kept back for the last ones.
_EVALUATION_SHARE = 0.03
_MOST_RESERVED = 0.3
_WRITING_SECONDS = 1.0
# If the time is up and no episode has ever ended, this many steps show that it was not for lack of time.
_SUSPECT_STEPS = 1000


class Session(BaseCallback):
    """Trains in stretches. Between them the pool plays evaluation episodes, so no second set of envs is needed.

    `later_evaluations` is how many more the caller will play within the same budget.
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
        later_evaluations: int,
    ) -> None:
        super().__init__()
        self._pool, self._encoders, self._settings = pool, encoders, settings.agent
        self._folder, self._budget, self._later = folder, budget, later_evaluations
        self._interface = Interface(pool.recipe, pool.schema, pool.actions, settings.agent.history)
        self._seeds = env_seeds(seed, "select", settings.agent.eval_episodes)
        self.env = PoolVecEnv(pool, seed)
        on_device = {key: copy.deepcopy(encoder).to(device) for key, encoder in encoders.items()}
        venv = VecEncode(self.env, on_device, settings.agent.history, pool.schema)
        self._algorithm = build_model(venv, settings, pool.actions, seed, device)
        self._rate = self._algorithm.lr_schedule(1.0)
        start_folder(folder, self._interface, encoders, settings, seed)
        self._logs = Logs(folder, self.env)
        self._algorithm.set_logger(self._logs.logger)
        self._begun = budget.elapsed
        self._rows, self._status, self._reserved = 0, "", 0.0
        self._longest = 0
        self._evaluation_step_seconds: float | None = None
        self._may_pause = False
        self._kept_training_return = -math.inf
        self.kept_steps: int | None = None
        self.kept_return: float | None = None

    def train(self) -> None:
        try:
            with Progress("train-agent") as self._progress:
                for stretch in range(1, self._settings.evaluations + 1):
                    self._pause_at = stretch / self._settings.evaluations
                    self._algorithm.learn(2**62, self, log_interval=None, reset_num_timesteps=False)  # pyright: ignore[reportArgumentType]
                    self._algorithm.end_episodes()
                    last = self._over()
                    self._evaluate(last)
                    if last or stop_requested():
                        break
                self._progress.update(self._used() if stop_requested() else 1.0, self._describe())
        finally:
            if self.env.env_steps and self.kept_return is None and (policy := self._policy()).is_finite():
                self._keep(policy, None)
            self._logs.close(self.kept_steps)

    def episodes_per_evaluation(self) -> int:
        """Whole rounds of the pool, as many as a small share of the time allows."""
        rounds = _EVALUATION_SHARE * self._budget.seconds / self._round_seconds()
        return min(len(self._seeds), len(self._pool) * max(1, int(min(rounds, len(self._seeds)))))

    def _round_seconds(self) -> float:
        """A generous guess at the time in which every worker plays one episode."""
        steps = max(self.env.env_steps, 1)
        longest = self._longest or steps / len(self._pool)
        length = min(2 * longest, self._pool.time_limit or math.inf)
        per_step = self._evaluation_step_seconds or (self._budget.elapsed - self._begun) / steps
        return 1.1 * length * len(self._pool) * per_step + 1e-3

    def _used(self) -> float:
        available = self._budget.seconds - self._reserved - _WRITING_SECONDS - self._begun
        by_time = (self._budget.elapsed - self._begun) / available if available > 0 else 1.0
        return min(1.0, max(by_time, self.env.env_steps / self._budget.steps))

    def _over(self) -> bool:
        after_next = self.env.env_steps + len(self._pool) * self._pool.recipe.repeat
        return self._used() >= 1 or after_next > self._budget.steps or stop_requested()

    def _on_rollout_start(self) -> None:
        # Pausing later in a rollout would throw it away.
        self._may_pause = True

    def _on_step(self) -> bool:
        used = self._used()
        if used * _LOG_ROWS >= self._rows:
            self._rows = math.floor(used * _LOG_ROWS) + 1
            self._checkpoint_progress(used)
        self._progress.update(used, f"{self.env.env_steps:,} steps{self._status}")
        pause, self._may_pause = self._may_pause and used >= self._pause_at, False
        return not (pause or self._over())

    def _checkpoint_progress(self, used: float) -> None:
        """What need not be done at every step."""
        final = self._settings.final_rate
        self._algorithm.lr_schedule = ConstantSchedule(self._rate * min(1.0, final + 2 * (1 - final) * (1 - used)))
        if used >= _MOST_WARM_UP and isinstance(self._algorithm, FastSAC):
            self._algorithm.learning_starts = min(self._algorithm.learning_starts, self.num_timesteps)
        self._longest = max([self._longest, *(episode.length for episode in self._logs.recent())])
        rounds = math.ceil(self.episodes_per_evaluation() / len(self._pool))
        wanted = (1 + self._later) * rounds * self._round_seconds()
        # The first steps are slow, and say little about what an evaluation will cost.
        self._reserved = min(wanted, _MOST_RESERVED * self._budget.seconds) if used > 0.05 else 0.0
        self._logs.write(self._budget.elapsed)
        self._status = self._describe().partition(" steps")[2]
        if not self.env.episodes and self._pool.time_limit is None and self.n_calls >= ENDLESS:
            raise never_ends(self._pool, self.env.env_steps // len(self._pool))

    def _describe(self) -> str:
        scores = (("return", self._logs.recent_return()), ("best evaluation", self.kept_return))
        return f"{self.env.env_steps:,} steps" + "".join(f", {name} {x:.1f}" for name, x in scores if x is not None)

    def _policy(self) -> Policy:
        return greedy_policy(self._algorithm, self._pool.actions)

    def _evaluate(self, last: bool) -> None:
        policy = self._policy()
        if not policy.is_finite():
            kept = f"The best agent so far is in {self._folder}." if self.kept_steps else "Nothing was kept."
            raise LatentpilotError(f"The policy's weights are no longer numbers. Try a lower learning rate. {kept}")
        seeds = self._seeds[: self.episodes_per_evaluation()]
        left = (self._budget.seconds_left - _WRITING_SECONDS) / (1 + self._later)
        budget = Budget(seconds=left if last else min(left, 3 * _EVALUATION_SHARE * self._budget.seconds))
        steps_before = self._pool.env_steps
        episodes = play(self._pool, Agent(self._interface, self._encoders, policy), seeds, budget)
        steps = self._pool.env_steps - steps_before
        if steps > 10 * len(self._pool):
            self._evaluation_step_seconds = budget.elapsed / steps
        self._longest = max([self._longest, *(episode.length for episode in episodes)])
        if len(episodes) == len(seeds):
            self._logs.write(self._budget.elapsed, episodes)
            score = fmean(episode.total_reward for episode in episodes)
            if self.kept_return is None or score >= self.kept_return:
                self._keep(policy, score)
        elif (self._logs.recent_return() or 0.0) >= self._kept_training_return:
            # With no time to evaluate, the training return is the best evidence that there is.
            self._keep(policy, None)
        unbroken = max(steps, self.env.env_steps // self._settings.evaluations) // len(self._pool)
        if (
            last
            and unbroken > _SUSPECT_STEPS
            and not (self._pool.episodes or self._pool.time_limit or stop_requested())
        ):
            raise never_ends(self._pool, unbroken)

    def _keep(self, policy: Policy, score: float | None) -> None:
        save_policy(self._folder, policy, self.env.env_steps)
        with atomic(self._folder / MODEL) as temporary:
            self._algorithm.save(temporary)
        self.kept_steps, self.kept_return = self.env.env_steps, score
        recent = self._logs.recent_return()
        self._kept_training_return = -math.inf if recent is None else recent
