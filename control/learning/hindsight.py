"""Hindsight experience replay on latents."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from ...data.envs.goal_reward import pack_info
from ..agent.goals import PACKED_INFO, Reward
from ..agent.policy_input import goal_gap
from ..config.settings import Strategy
from .replay import Batch, Replay

_OPEN = np.iinfo(np.int64).max


class Hindsight(NamedTuple):
    """Observations end with the achieved and the desired goal, `size` numbers each. `reward` takes packed infos."""

    size: int
    reward: Reward
    strategy: Strategy = "future"
    share: float = 0.8
    keeps_infos: bool = True
    # Whether the goals' gap comes before them.
    gap: bool = False


class GoalReplay(Replay):
    """Gives a share of each batch a goal that its episode really reached. Ends of episodes are never relabelled.

    Every reward in a batch, real or relabelled, comes from `hindsight.reward`; the stored ones are not used.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str,
        n_envs: int,
        gamma: float,
        hindsight: Hindsight,
    ) -> None:
        super().__init__(buffer_size, observation_space, action_space, device, n_envs, 1, gamma)
        self.hindsight = hindsight
        # For each slot, the first and the last step of its episode. Steps count up for ever.
        self._episodes = np.zeros((2, self.buffer_size * n_envs), np.int64)
        self._infos = np.empty(self.buffer_size * n_envs if hindsight.keeps_infos else 0, object)
        self._steps, self._opened, self._finished = 0, np.zeros(n_envs, np.int64), False
        self._loaded: dict[int, Batch] = {}

    @property
    def ready(self) -> bool:
        return self._finished and super().ready

    def end_episodes(self) -> None:
        super().end_episodes()
        self._close(np.flatnonzero(self._opened < self._steps))

    def _close(self, envs: NDArray[Any]) -> None:
        for env in envs:
            steps = np.arange(max(self._opened[env], self._steps - self.buffer_size), self._steps)
            self._episodes[1, steps % self.buffer_size * self.n_envs + env] = self._steps - 1
            self._opened[env], self._finished = self._steps, True

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        slots = slice(self.pos * self.n_envs, (self.pos + 1) * self.n_envs)
        super().add(obs, next_obs, action, reward, done, infos)
        self._episodes[0, slots], self._episodes[1, slots] = self._opened, _OPEN
        if len(self._infos):
            self._infos[slots] = np.array([info.get(PACKED_INFO) or pack_info(info) for info in infos], object)
        self._steps += 1
        self._close(np.flatnonzero(done))

    def prepare(self, updates: int, rows: int) -> None:
        """Build batches now, as the env that computes their rewards cannot be asked while it steps."""
        size, reward, strategy, share, _, gap = self.hindsight
        picked = self._pick_many(updates, rows).cpu().numpy()
        slots, oldest = picked % len(self._links), self._steps - self.size()
        steps = oldest + (slots // self.n_envs - oldest) % self.buffer_size
        first, last = self._episodes.take(slots, 1)
        last = np.minimum(last, self._steps - 1)
        if strategy != "final":
            first = steps if strategy == "future" else np.maximum(first, oldest)
            last = first + (np.random.random(len(slots)) * (last + 1 - first)).astype(np.int64)
        sources = torch.from_numpy(last % self.buffer_size * self.n_envs + slots % self.n_envs).to(self.device)
        reached = self._observations[:, -2 * size : -size].index_select(0, self._links[:, 1].index_select(0, sources))

        batch = self.gather(torch.from_numpy(slots).to(self.device))
        both, kept = batch.observations.view(2, updates, rows, -1), rows - round(share * rows)
        both[:, :, kept:, -size:] = reached.view(updates, rows, size)[:, kept:]
        if gap:
            both[..., -3 * size : -2 * size] = goal_gap(both[..., -2 * size : -size], both[..., -size:])
        goals = batch.observations[len(slots) :, -2 * size :].cpu().numpy()
        infos = self._infos[slots].tolist() if len(self._infos) else []
        returns = torch.from_numpy(np.asarray(reward(goals[:, :size], goals[:, size:], infos), np.float32))
        self._queue(batch._replace(returns=returns.to(self.device).view(-1, 1)), rows)

    def advance(self, rows: int) -> None:
        if not self._prepared or len(self._prepared[0].actions) != rows:
            self.prepare(1, rows)
        batch = self._prepared.popleft()
        if self.device.type == "cuda" and rows in self._loaded:
            # A CUDA graph reads the same memory every time.
            for target, source in zip(self._loaded[rows], batch, strict=True):
                target.copy_(source)
        else:
            self._loaded[rows] = batch

    def draw(self, rows: int) -> Batch:
        return self._loaded[rows]

    def state(self) -> dict[str, Any]:
        used = min(self._steps, self.buffer_size) * self.n_envs
        infos = self._infos[:used]
        return super().state() | {
            "episodes": self._episodes[:, :used],
            "infos": np.frombuffer(b"".join(infos), np.uint8),
            "info_ends": np.cumsum([0, *map(len, infos)]),
            "goal_counters": (self._steps, self._opened, self._finished),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._episodes[:, : state["episodes"].shape[1]] = state["episodes"]
        joined, ends = state["infos"].tobytes(), state["info_ends"].tolist()
        self._infos[: len(ends) - 1] = np.array([joined[a:b] for a, b in pairwise(ends)], object)
        self._steps, self._opened, self._finished = state["goal_counters"]
