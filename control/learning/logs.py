"""A training run's TensorBoard and CSV logs, and its learning curve."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.logger import Logger, make_output_format

from ...data.envs.player import Episode, success_rate
from ...data.system.files import atomic
from ..agent.store import CURVE, EVENTS
from ..pool_env import PoolVecEnv

_RECENT = 20


class Logs:
    """Every log counts the env's own steps. `earlier` is the `rows` of a checkpoint, with which they begin again."""

    def __init__(self, folder: Path, env: PoolVecEnv, earlier: Iterable[dict[str, Any]] = ()) -> None:
        for stale in folder.glob(EVENTS):
            stale.unlink()
        self.logger = Logger(str(folder), [make_output_format(name, str(folder)) for name in ("csv", "tensorboard")])
        self._folder, self._env = folder, env
        self.rows: list[dict[str, Any]] = []
        for row in earlier:
            self._dump(row)

    def recent(self) -> list[Episode]:
        return [episode for _, episode in self._env.episodes[-_RECENT:]]

    def recent_return(self) -> float | None:
        return fmean(episode.total_reward for episode in self.recent()) if self._env.episodes else None

    def recent_success(self) -> float | None:
        return success_rate(self.recent())

    def write(self, seconds: float, evaluation: Sequence[Episode] = ()) -> None:
        row: dict[str, Any] = {"time/env_steps": self._env.env_steps, "time/seconds": round(seconds, 2)}
        if recent := self.recent():
            row["rollout/ep_rew_mean"] = self.recent_return()
            row["rollout/ep_len_mean"] = fmean(episode.length for episode in recent)
        if evaluation:
            row["eval/mean_reward"] = fmean(episode.total_reward for episode in evaluation)
        self._dump(row | {"rollout/success_rate": self.recent_success(), "eval/success_rate": success_rate(evaluation)})

    def _dump(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if value is not None:
                self.logger.record(name, value)
        self.rows.append(dict(self.logger.name_to_value))
        self.logger.dump(row["time/env_steps"])

    def close(self, kept_steps: int | None) -> None:
        self.logger.close()
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        if self._env.episodes:
            steps, returns = np.array([(at, episode.total_reward) for at, episode in self._env.episodes]).T
            counts = np.minimum(np.arange(len(returns)) + 1, _RECENT)
            smooth = np.convolve(returns, np.ones(_RECENT))[: len(returns)] / counts
            axes.plot(steps, returns, ".", color="C0", alpha=0.25, markersize=3, label="training episodes")
            axes.plot(steps, smooth, color="C0", label=f"mean of the last {_RECENT}")
        scores = [(row["time/env_steps"], row["eval/mean_reward"]) for row in self.rows if "eval/mean_reward" in row]
        axes.plot(*np.reshape(scores, (-1, 2)).T, "o", color="C1", label="evaluations")
        if kept_steps is not None:
            axes.axvline(kept_steps, color="C2", linestyle="--", label="kept agent")
        axes.set(xlabel="env steps", ylabel="return")
        axes.set_title(self._env.pool.recipe.id, parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend()
        with atomic(self._folder / CURVE) as temporary:
            figure.savefig(temporary, dpi=110)
