"""Training in an env: its logs, and evaluations in the same pool, so that no second set of envs is needed."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...data.envs.pool import env_seeds
from ...data.system.budget import Budget
from ...data.system.progress import figure
from ..agent.play import Playable, play
from ..config.settings import AgentSettings
from ..learners.sb3_learner import Sb3Learner
from ..replay.replay import Replay
from .collector import PoolCollector
from .logs import Logs
from .loop import Trainer
from .schedule import EvalCost, EvalSchedule

# Hears the number of each evaluation but the last, and the best return so far.
Interim = Callable[[int, float], None]


class EnvTrainer(Trainer):
    """`later_evaluations` is how many more the caller will play within the same budget."""

    collector: PoolCollector
    learner: Sb3Learner

    def __init__(
        self,
        collector: PoolCollector,
        replay: Replay,
        learner: Sb3Learner,
        settings: AgentSettings,
        folder: Path,
        budget: Budget,
        seed: int,
        later_evaluations: int = 0,
    ) -> None:
        schedule = EvalSchedule(budget, collector, settings.evaluations, settings.checkpoint_seconds)
        super().__init__(collector, replay, learner, schedule)
        self.cost = EvalCost(schedule, collector.pool, settings.eval_episodes, later_evaluations)
        self.logs, self.evaluation_seconds = Logs(folder, collector), 0.0
        self._seeds = env_seeds(seed, "select", settings.eval_episodes)

    @abstractmethod
    def player(self) -> Playable:
        """The present policy, acting greedily."""

    def run(self, title: str) -> None:
        self.logs.open()
        try:
            super().run(title)
        finally:
            with suppress(OSError):
                self.logs.close(self.best.steps)

    def evaluate(self) -> Sequence[float]:
        pool, seeds, budget = self.collector.pool, self._seeds[: self.cost.episodes()], self.cost.allowed()
        before = pool.env_steps
        episodes = play(pool, self.player(), seeds, budget)
        self.cost.note_evaluation(episodes, pool.env_steps - before, budget.elapsed)
        self.evaluation_seconds += budget.elapsed
        if len(episodes) < len(seeds):
            return []
        self.logs.write(self.schedule.budget.elapsed, {}, episodes)
        return [episode.total_reward for episode in episodes]

    def training_return(self) -> float | None:
        return self.logs.recent_return()

    def log(self) -> None:
        self.cost.note_training(self.logs.recent())
        self.logs.write(self.schedule.budget.elapsed, self.learner.figures())

    def status(self) -> str:
        scores = ("return", self.training_return()), ("best evaluation", self.best.score)
        text = "".join(f", {name} {figure(score)}" for name, score in scores if score is not None)
        return text if (success := self.logs.recent_success()) is None else f"{text}, success {success:.0%}"
