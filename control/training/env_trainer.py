"""Training in an env, with its TensorBoard and CSV logs and its learning curve."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.logger import Logger, make_output_format

from ...data.envs.player import Episode, success_rate
from ...data.system.files import atomic, claim, discard
from ...data.system.progress import figure
from ..agent.play import Playable
from ..agent.store import CURVE, EVENTS, PROGRESS
from ..learners.sb3_learner import Sb3Learner
from ..replay.replay import Replay
from .collector import PoolCollector
from .evaluator import Evaluator
from .loop import Trainer

_RECENT = 20


class Logs:
    """Every log counts the env's own steps. `open` begins them again with `rows`, which a checkpoint may have set."""

    def __init__(self, folder: Path, collector: PoolCollector) -> None:
        self._folder, self._collector = folder, collector
        self.rows: list[dict[str, Any]] = []

    def open(self) -> None:
        folder = self._folder
        discard(folder, EVENTS)
        claim(folder / PROGRESS)
        others = set(folder.glob(EVENTS))
        self._logger = Logger(str(folder), [make_output_format(name, str(folder)) for name in ("csv", "tensorboard")])
        for path in set(folder.glob(EVENTS)) - others:
            claim(path)
        for row in self.rows:
            self._dump(row)

    def recent(self) -> list[Episode]:
        return [episode for _, episode in self._collector.episodes[-_RECENT:]]

    def recent_return(self) -> float | None:
        return fmean(episode.total_reward for episode in self.recent()) if self._collector.episodes else None

    def recent_success(self) -> float | None:
        return success_rate(self.recent())

    def write(self, seconds: float, figures: Mapping[str, float], evaluation: Sequence[Episode] = ()) -> None:
        row: dict[str, Any] = {"time/env_steps": self._collector.steps, "time/seconds": round(seconds, 2)}
        if recent := self.recent():
            row["rollout/ep_rew_mean"] = self.recent_return()
            row["rollout/ep_len_mean"] = fmean(episode.length for episode in recent)
        if evaluation:
            row["eval/mean_reward"] = fmean(episode.total_reward for episode in evaluation)
        row |= {"rollout/success_rate": self.recent_success(), "eval/success_rate": success_rate(evaluation), **figures}
        self.rows.append({name: value for name, value in row.items() if value is not None})
        self._dump(self.rows[-1])

    def _dump(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            self._logger.record(name, value)
        self._logger.dump(row["time/env_steps"])

    def close(self, kept_steps: int | None) -> None:
        self._logger.close()
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        if self._collector.episodes:
            steps, returns = np.array([(at, episode.total_reward) for at, episode in self._collector.episodes]).T
            counts = np.minimum(np.arange(len(returns)) + 1, _RECENT)
            smooth = np.convolve(returns, np.ones(_RECENT))[: len(returns)] / counts
            axes.plot(steps, returns, ".", color="C0", alpha=0.25, markersize=3, label="training episodes")
            axes.plot(steps, smooth, color="C0", label=f"mean of the last {_RECENT}")
        scores = [(row["time/env_steps"], row["eval/mean_reward"]) for row in self.rows if "eval/mean_reward" in row]
        axes.plot(*np.reshape(scores, (-1, 2)).T, "o", color="C1", label="evaluations")
        if kept_steps is not None:
            axes.axvline(kept_steps, color="C2", linestyle="--", label="kept agent")
        axes.set(xlabel="env steps", ylabel="return")
        axes.set_title(self._collector.pool.recipe.id, parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend()
        with atomic(self._folder / CURVE) as temporary:
            figure.savefig(temporary, dpi=110)


class EnvTrainer(Trainer):
    collector: PoolCollector
    learner: Sb3Learner

    def __init__(self, evaluator: Evaluator, replay: Replay, learner: Sb3Learner, folder: Path) -> None:
        super().__init__(evaluator.collector, replay, learner, evaluator.schedule)
        self._evaluator, self.logs = evaluator, Logs(folder, evaluator.collector)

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
        if episodes := self._evaluator.play(self.player()):
            self.logs.write(self.schedule.budget.elapsed, {}, episodes)
        return [episode.total_reward for episode in episodes]

    def training_return(self) -> float | None:
        return self.logs.recent_return()

    def log(self) -> None:
        self._evaluator.note_training(self.logs.recent())
        self.logs.write(self.schedule.budget.elapsed, self.learner.figures())

    def status(self) -> str:
        scores = ("return", self.training_return()), ("best evaluation", self.best.score)
        text = "".join(f", {name} {figure(score)}" for name, score in scores if score is not None)
        return text if (success := self.logs.recent_success()) is None else f"{text}, success {success:.0%}"
