"""A training run's TensorBoard and CSV logs, and its learning curve."""

from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.logger import Logger, make_output_format

from ...data.envs.player import Episode
from ...data.files import atomic
from ..agent_files import CURVE
from ..pool_env import PoolVecEnv

_RECENT = 20


class Logs:
    """Every log counts the env's own steps."""

    def __init__(self, folder: Path, env: PoolVecEnv) -> None:
        self.logger = Logger(str(folder), [make_output_format(name, str(folder)) for name in ("csv", "tensorboard")])
        self._folder, self._env = folder, env
        self._evaluations: list[tuple[int, float]] = []

    def recent(self) -> list[Episode]:
        return [episode for _, episode in self._env.episodes[-_RECENT:]]

    def recent_return(self) -> float | None:
        return fmean(episode.total_reward for episode in self.recent()) if self._env.episodes else None

    def write(self, seconds: float, evaluation: list[Episode] | None = None) -> None:
        if recent := self.recent():
            self.logger.record("rollout/ep_rew_mean", self.recent_return())
            self.logger.record("rollout/ep_len_mean", fmean(episode.length for episode in recent))
        if successes := [episode.success for episode in recent if episode.success is not None]:
            self.logger.record("rollout/success_rate", fmean(successes))
        if evaluation:
            self._evaluations.append((self._env.env_steps, fmean(episode.total_reward for episode in evaluation)))
            self.logger.record("eval/mean_reward", self._evaluations[-1][1])
        self.logger.record("time/env_steps", self._env.env_steps)
        self.logger.record("time/seconds", round(seconds, 2))
        self.logger.dump(self._env.env_steps)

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
        axes.plot(*np.reshape(self._evaluations, (-1, 2)).T, "o", color="C1", label="evaluations")
        if kept_steps is not None:
            axes.axvline(kept_steps, color="C2", linestyle="--", label="kept agent")
        axes.set(xlabel="env steps", ylabel="return")
        axes.set_title(self._env.pool.recipe.id, parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend()
        with atomic(self._folder / CURVE) as temporary:
            figure.savefig(temporary, dpi=110)
