"""A replay buffer of torch tensors that holds each observation once."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

_MOST_PREPARED = 32


class Batch(NamedTuple):
    observations: Tensor  # (2 * rows, width): where each return starts, then where each ends
    actions: Tensor  # (rows, action_dim)
    returns: Tensor  # (rows, 1)
    discounts: Tensor  # (rows, 1): the weight of the value at the end, which is 0 after a termination


def _untouched(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that take no memory until they are written; on a CPU, `torch.zeros` would write every page."""
    if device.type != "cpu":
        return torch.zeros(rows, width, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros((rows, width * dtype.itemsize), np.uint8)).view(dtype)


def _write(ring: Tensor, position: int, rows: NDArray[Any]) -> None:
    start = position % ring.shape[0]
    room = ring.shape[0] - start
    if len(rows) > room:
        _write(ring, 0, rows[room:])
        rows = rows[:room]
    ring[start : start + len(rows)] = torch.from_numpy(rows)


class Replay(ReplayBuffer):
    """Transitions in one ring, which point into a second ring of observations.

    Both have about `buffer_size` rows. An episode has one more observation than transitions, so each
    stored episode shortens the memory by one transition. An n-step return stops early at its episode's
    end and at the newest transition. `draw` has fixed shapes and never reads from the device, so a CUDA
    graph can hold it.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        # ReplayBuffer's own constructor would only allocate the arrays that this class replaces.
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.handle_timeout_termination = True
        self.n_steps = n_steps
        # For `sample` alone: the hand-written updates scale rewards themselves.
        self.reward_scale = 1.0
        # The first `_demo_steps` steps are demonstrations, which fill this share of a batch until they are overwritten.
        self._demo_share, self._demo_steps = 0.0, 0
        self._prepared: deque[Batch] = deque()
        slots, (width,) = self.buffer_size * n_envs, self.obs_shape
        self._observations = _untouched(slots + 2 * n_envs, int(width), torch.float32, self.device)
        # Columns: the action, the reward, and 0 after a termination or else 1.
        self._outcomes = _untouched(slots, self.action_dim + 2, torch.float32, self.device)
        # Columns: the observation's row, the next observation's row, and the env's clock.
        self._links = _untouched(slots, 3, torch.int64, self.device)
        # The oldest transition's slot and the number of transitions, of all and then of the demonstrations.
        self._span = torch.zeros(4, dtype=torch.int64, device=self.device)
        self._ahead = torch.arange(n_steps, device=self.device)
        self._powers = (gamma ** torch.arange(n_steps + 1, device=self.device).double()).float()[:, None]

        # Row numbers on this side count up for ever, and wrap only when they are used.
        self._written = 0
        self._current = np.zeros(n_envs, np.int64)
        self._first_rows: deque[int] = deque(maxlen=self.buffer_size)
        self._ended = np.ones(n_envs, bool)
        # An env's clock ticks once a step and skips between episodes. So the transition k steps on
        # belongs to the same return exactly if its clock is k ahead, which old and empty slots never are.
        self._clocks = np.zeros(n_envs, np.int64)

    def size(self) -> int:
        """The number of steps held, each with one transition for every env."""
        return len(self._first_rows)

    @property
    def ready(self) -> bool:
        return self.size() > 0

    def favour_contents(self, share: float) -> None:
        """Treat all that is held now as demonstrations."""
        self.end_episodes()
        self._demo_share, self._demo_steps = share, self.size()
        self._publish_span()

    def reset(self) -> None:
        self._first_rows.clear()
        self.full = False
        self.end_episodes()

    def end_episodes(self) -> None:
        """Treat each env's newest transition as truncated."""
        self._ended[:] = True

    def add(
        self,
        obs: NDArray[Any],
        next_obs: NDArray[Any],
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every env. Within an episode, `obs` is taken to be the last step's `next_obs`."""
        if self._ended.any():
            self._current[self._ended] = self._append(obs[self._ended])
            self._clocks += self._ended
        self._clocks += 1
        following = self._append(next_obs)

        rows = self._observations.shape[0]
        links = np.empty((self.n_envs, 3), np.int64)
        links[:, 0], links[:, 1], links[:, 2] = self._current % rows, following % rows, self._clocks
        outcomes = np.empty((self.n_envs, self.action_dim + 2), np.float32)
        outcomes[:, :-2], outcomes[:, -2] = action.reshape(self.n_envs, -1), reward
        outcomes[:, -1] = [
            not end or info.get("TimeLimit.truncated", False) for end, info in zip(done, infos, strict=True)
        ]
        _write(self._links, self.pos * self.n_envs, links)
        _write(self._outcomes, self.pos * self.n_envs, outcomes)

        self._first_rows.append(int(self._current.min()))
        while self._first_rows[0] < self._written - rows:
            self._first_rows.popleft()
        self._current, self._ended = following, np.array(done, bool)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0
        self._publish_span()

    def _publish_span(self) -> None:
        span = (self.pos - self.size()) % self.buffer_size, self.size()
        demos = (0, self._demo_steps) if span[0] == 0 and not self.full else span
        self._span.copy_(torch.from_numpy(np.array([*span, *demos]) * self.n_envs))

    def prepare(self, updates: int, rows: int) -> None:
        """Hear of the next batches while the envs are at rest. A CPU gathers several far sooner than each alone."""
        if self.device.type == "cpu" and updates > 1:
            self._queue(self.gather(self._pick_many(min(updates, _MOST_PREPARED), rows)), rows)

    def _pick_many(self, updates: int, rows: int) -> Tensor:
        # Each batch has its own share of demonstrations.
        return torch.cat([self._pick(rows) for _ in range(updates)]) if self._demo_share else self._pick(updates * rows)

    def _queue(self, batch: Batch, rows: int) -> None:
        """Cut one long batch into those of the next updates."""
        updates = len(batch.actions) // rows
        if updates == 1:
            self._prepared = deque([batch])
        else:
            both = batch.observations.view(2, updates, rows, -1).transpose(0, 1).flatten(1, 2)
            parts = (tensor.unflatten(0, (updates, rows)).unbind() for tensor in batch[1:])
            self._prepared = deque(map(Batch, both.unbind(), *parts))

    def advance(self, rows: int) -> None:
        """Called before each `draw`, and outside any CUDA graph."""

    def _pick(self, rows: int) -> Tensor:
        oldest, count, oldest_demo, demos = self._span.unbind()
        slots = torch.randint(1 << 62, (rows,), device=self.device)
        if not self._demo_share:
            return slots.remainder_(count).add_(oldest)
        favoured = round(self._demo_share * rows)
        slots[:favoured].remainder_(demos).add_(oldest_demo)
        slots[favoured:].remainder_(count).add_(oldest)
        return slots

    def draw(self, rows: int) -> Batch:
        """Sample transitions with replacement."""
        if self._prepared and len(self._prepared[0].actions) == rows:
            return self._prepared.popleft()
        return self.gather(self._pick(rows))

    def gather(self, slots: Tensor) -> Batch:
        """Build the returns that start at these slots: `step * n_envs + env`, counted from the first step ever."""
        rows, size = slots.shape[0], self._links.shape[0]
        window = slots if self.n_steps == 1 else slots.add(self._ahead[:, None], alpha=self.n_envs).view(-1)
        window = window.remainder(size)
        links, outcomes = self._links.index_select(0, window), self._outcomes.index_select(0, window)
        actions, rewards, goes_on = outcomes.split_with_sizes((self.action_dim, 1, 1), 1)
        starts, ends, clocks = links.unbind(1)
        if self.n_steps == 1:
            returns, discounts = rewards, goes_on * self._powers[1]
        else:
            clocks = clocks.view(-1, rows) - self._ahead[:, None]
            inside = clocks == clocks[0]
            returns = (rewards.view(-1, rows) * inside).mul_(self._powers[:-1]).sum(0)[:, None]
            last = inside[1:].sum(0, keepdim=True)
            discounts = (goes_on.view(-1, rows) * self._powers[1:]).gather(0, last).view(-1, 1)
            starts, ends, actions = starts[:rows], ends.view(-1, rows).gather(0, last).view(-1), actions[:rows]
        return Batch(self._observations.index_select(0, torch.cat((starts, ends))), actions, returns, discounts)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """`draw`, in the form that SB3's own updates take."""
        if env is not None:
            raise ValueError("This replay does not apply VecNormalize. Standardise observations in the env instead.")
        self.advance(batch_size)
        observations, actions, returns, discounts = self.draw(batch_size)
        first, last = observations.chunk(2)
        return ReplayBufferSamples(
            first, actions, last, (discounts == 0).float(), returns * self.reward_scale, discounts
        )

    def inputs_held(self) -> Tensor:
        """A view of every observation that has been stored."""
        return self._observations[: self._written]

    def rewards_held(self) -> Tensor:
        return self._outcomes[: self._used(), -2]

    def _used(self) -> int:
        return len(self._links) if self.full else self.pos * self.n_envs

    def state(self) -> dict[str, Any]:
        """All that is held, without the rows that have never been written."""
        used = self._used()
        return {
            "tables": [self.inputs_held(), self._outcomes[:used], self._links[:used]],
            "first_rows": np.array(self._first_rows, np.int64),
            "counters": (self.pos, self.full, self._written, self._clocks, self._demo_share, self._demo_steps),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take on a `state`. The episodes that were in progress count as truncated."""
        for table, saved in zip((self._observations, self._outcomes, self._links), state["tables"], strict=True):
            table[: len(saved)] = saved
        self._first_rows.extend(state["first_rows"].tolist())
        self.pos, self.full, self._written, self._clocks, self._demo_share, self._demo_steps = state["counters"]
        self._publish_span()

    def _append(self, observations: NDArray[Any]) -> NDArray[np.int64]:
        _write(self._observations, self._written, np.array(observations, np.float32))
        self._written += len(observations)
        return np.arange(self._written - len(observations), self._written)
