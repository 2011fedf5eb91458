"""A worker pool as a Stable-Baselines3 VecEnv."""

import time
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ..data.envs.player import Episode
from ..data.envs.pool import EnvPool, env_seeds
from ..data.envs.worker import Reply
from ..data.schema import Observation
from .agent.goals import PACKED_INFO


class Source(Protocol):
    """Where steps come from: the pool, or in real time the process that drives it."""

    def reset(self, index: int, seed: int, training: bool, with_state: bool = ..., with_info: bool = ...) -> None: ...

    def step(self, index: int, choice: NDArray[Any]) -> None: ...

    def receive(self, index: int) -> Reply: ...


class PoolVecEnv(VecEnv):
    """Training episodes from a borrowed pool. It counts the env's own steps, and lists the finished episodes.

    `with_info` passes each step's packed info on, for `compute_reward`.
    """

    def __init__(self, pool: EnvPool, seed: int, with_info: bool = False) -> None:
        self.pool, self._with_info = pool, with_info
        self.source: Source = pool
        self.env_steps = self.resets = 0
        self.waiting_seconds = 0.0
        self.episodes: list[tuple[int, Episode]] = []
        self._seed = seed
        parts: dict[str, spaces.Space[Any]] = {key: sensor.space for key, sensor in pool.schema.sensors.items()}
        for key, spec in pool.schema.cameras.items():
            parts[key] = spaces.Box(min(spec.low), max(spec.high), spec.shape, np.dtype(spec.dtype).type)
        super().__init__(len(pool), spaces.Dict(parts), pool.actions.space)

    def state(self) -> dict[str, Any]:
        episodes = [(at, total, length, np.nan if won is None else won) for at, (total, length, won) in self.episodes]
        return {
            "env_steps": self.env_steps,
            "resets": self.resets,
            "episodes": np.array(episodes, float).reshape(-1, 4),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """The next reset then takes seeds that have not been played."""
        self.env_steps, self.resets = state["env_steps"], state["resets"]
        self.episodes = [
            (int(at), Episode(total, int(length), None if np.isnan(won) else bool(won)))
            for at, total, length, won in state["episodes"].tolist()
        ]

    def reset(self) -> Observation:
        self.resets += 1
        seeds = env_seeds(self._seed, "train", self.resets * self.num_envs)[-self.num_envs :]
        for index, seed in enumerate(seeds):
            self.source.reset(index, seed, training=True, with_info=self._with_info)
        return _stack([self.source.receive(index) for index in range(self.num_envs)])

    def step_async(self, actions: NDArray[Any]) -> None:
        if not np.isfinite(actions).all():
            raise FloatingPointError("The policy chose an action that is not a number.")
        for index, action in enumerate(actions):
            self.source.step(index, action)

    def step_wait(self) -> VecEnvStepReturn:
        start = time.perf_counter()
        replies = [self.source.receive(index) for index in range(self.num_envs)]
        self.waiting_seconds += time.perf_counter() - start
        self.env_steps += sum(reply.outcome.steps for reply in replies)
        infos: list[dict[str, Any]] = [{PACKED_INFO: r.outcome.info} if self._with_info else {} for r in replies]
        for (_, outcome, last), info in zip(replies, infos, strict=True):
            if outcome.episode and last:
                self.episodes.append((self.env_steps, outcome.episode))
                info["terminal_observation"] = {key: value.copy() for key, value in last.observation.items()}
                info["TimeLimit.truncated"] = not outcome.terminated
        rewards = np.array([reply.outcome.reward for reply in replies], np.float32)
        return _stack(replies), rewards, np.array([reply.last is not None for reply in replies]), infos

    def close(self) -> None:
        """The pool's owner closes it."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != "render_mode":
            self._unreachable(attr_name)
        return [None for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._unreachable(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._unreachable(method_name)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _unreachable(self, name: str) -> NoReturn:
        raise AttributeError(f"A pool's envs give only frames, sensors and rewards, not {name}.")


def _stack(replies: list[Reply]) -> Observation:
    return {key: np.stack([reply.view.observation[key] for reply in replies]) for key in replies[0].view.observation}
