"""The replay: one row for each observation, with the step that led to it and the frames behind it."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.envs.goal_reward import pack_info
from ...data.schema import Observation
from ..agent.policy_input import PolicyInput
from .frames import FrameBuffer
from .hindsight import Hindsight

Rows = NDArray[np.int64]
# A batch of observations, or of policy inputs that need no encoding.
Seen = Observation | NDArray[Any]
ENCODED_AT_ONCE = 128
_TABLES = "inputs", "actions", "rewards", "unshaped", "terminal", "source", "episode", "previous", "following"
_INDEXES = "arrivals", "episode_first", "episode_last"
_COUNTERS = "count", "added", "oldest", "episodes", "recorded", "demos"


class RewardScale:
    """One over the root mean square of the rewards that are not 0, so that rare ones are not blown up.

    It only ever shrinks: an agent that earns less than random play did is not pressed harder. `fixed` overrules it.
    """

    def __init__(self, fixed: float | None = None) -> None:
        self._fixed, self._squares, self._paid, self._unit = fixed, 0.0, 0, 0.0

    def observe(self, rewards: NDArray[Any]) -> None:
        rewards = rewards.astype(float, copy=False)
        self._squares += float(rewards @ rewards)
        self._paid += int(np.count_nonzero(rewards))

    def value(self) -> float:
        self._unit = max(self._unit, math.sqrt(self._squares / max(self._paid, 1)))
        return self._fixed or 1 / (self._unit or 1)

    def state_dict(self) -> Sequence[Any]:
        return self._squares, self._paid, self._unit

    def load_state_dict(self, state: Sequence[Any]) -> None:
        self._squares, self._paid, self._unit = state


class Source(IntEnum):
    """Who chose an action."""

    RANDOM = 0
    AGENT = 1
    DEMONSTRATION = 2
    CORRECTION = 3


class Step(NamedTuple):
    """One decision of each env. `observation` has what each led to, then a new episode's first for each in `ended`."""

    observation: Seen
    choices: NDArray[Any]
    rewards: NDArray[Any]
    unshaped: NDArray[Any]
    terminated: NDArray[np.bool_]
    sources: NDArray[Any]
    ended: Sequence[int] = ()
    # As `pack_info` gives them, where a goal's reward needs them.
    infos: Sequence[bytes] = ()


class Batch(NamedTuple):
    """The transitions of one update or, with one more axis in front, of several."""

    observations: Tensor  # (2 * rows, width): where each return starts, then where each ends
    actions: Tensor  # (rows, axes)
    returns: Tensor  # (rows, 1), scaled
    discounts: Tensor  # (rows, 1): the weight of the value at the end, which is 0 after a termination

    def each(self) -> Iterator["Batch"]:
        return map(Batch, *(part.unbind() for part in self))


class Replay:
    """A ring of rows in the host's memory. It holds the latest `capacity` observations of `envs` envs.

    `previous` and `following` link the rows of an episode, and point at the row itself where there is none. The
    transitions are numbered for ever, from `oldest` to `added`; `arrivals` has the row that each led to, which holds
    its action and reward. The first `recorded` came from a recording, and the first `demos` are demonstrations.
    `policy_input` makes observations into rows. With `frames`, they are kept, and `reencode` can make all rows anew.
    """

    def __init__(
        self,
        capacity: int,
        envs: int,
        axes: int,
        policy_input: PolicyInput | int,
        reward_scale: float | None = None,
        hindsight: Hindsight | None = None,
        seed: int | None = None,
    ) -> None:
        """A number as `policy_input` is the width of rows that come ready."""
        if isinstance(policy_input, int):
            self.policy_input, width, history, dtype = None, policy_input, 1, "float32"
        else:
            self.policy_input = policy_input
            width, history, dtype = policy_input.size, policy_input.history, policy_input.dtype
        self.hindsight, self.envs = hindsight, envs
        self.frames: FrameBuffer | None = None
        self.scale, self.rng = RewardScale(reward_scale), np.random.default_rng(seed)
        self.encoding_seconds = 0.0
        # No link is longer than three rows for each env, so this many old rows hold the history of the others.
        self._margin = 3 * max(envs, 1) * history
        self._size = size = capacity + self._margin
        # Zeros take no memory until they are written.
        self.inputs, self.actions = np.zeros((size, width), dtype), np.zeros((size, axes), np.float32)
        self.rewards, self.unshaped = np.zeros((2, size), np.float32)
        self.terminal, self.source = np.zeros(size, bool), np.zeros(size, np.uint8)
        self.episode, self.previous, self.following = np.zeros((3, size), np.int64)
        self.arrivals, self.episode_first, self.episode_last = np.zeros((3, size), np.int64)
        self._infos = np.full(size if hindsight and hindsight.keeps_infos else 0, b"", object)
        self.count = self.added = self.oldest = self.episodes = self.recorded = self.demos = 0
        # The slot of each env's newest row.
        self.latest = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return self.added - self.oldest

    def begin(self, observation: Seen | None) -> NDArray[Any]:
        """Open an episode in each env, and return the policy's inputs. Those in progress count as truncated."""
        if observation is None:
            return self.inputs[:0]
        self.latest = slots = self._allot(self.envs)
        self._open(slots)
        self._store(slots, observation)
        return self.inputs[slots]

    def add(self, step: Step | None) -> NDArray[Any]:
        """Store one step of every env, and return the policy's next inputs."""
        if step is None:
            return self.inputs[:0]
        slots = self._allot(self.envs + len(step.ended))
        reached, opening = slots[: self.envs], slots[self.envs :]
        self.previous[reached], self.episode[reached] = self.latest, self.episode[self.latest]
        self.latest = reached.copy()
        if len(opening):
            self._open(opening)
            self.latest[step.ended] = opening
        self._link(slots, np.arange(self.envs), step)
        return self.inputs[self.latest]

    def add_recorded(self, step: Step, opens: NDArray[np.bool_], known: NDArray[np.bool_]) -> None:
        """Store the next rows of a recording, each with the step that led to it where that is `known`."""
        slots = self._allot(len(opens))
        self.previous[slots] = (slots - 1) % self._size
        self._open(slots[opens])
        self.episode[slots] = self.episodes - 1 - opens.sum() + opens.cumsum()
        self.actions[slots] = step.choices
        arrived: list[Any] = [part[known] for part in step[1:6]]
        self._link(slots, np.flatnonzero(known), Step(step.observation, *arrived))
        self.recorded = self.added

    def _allot(self, rows: int) -> Rows:
        slots = np.arange(self.count, self.count + rows) % self._size
        self.following[slots] = slots
        return slots

    def _open(self, slots: Rows) -> None:
        numbers = np.arange(self.episodes, self.episodes + len(slots))
        self.previous[slots], self.episode[slots], self.episode_first[numbers % self._size] = slots, numbers, -1
        self.episodes += len(slots)

    def _link(self, slots: Rows, arriving: Rows, step: Step) -> None:
        """Store new rows, and the transitions that led to some of them."""
        reached, rows = slots[arriving], self.count + arriving
        self.actions[reached], self.rewards[reached], self.unshaped[reached] = step.choices, step.rewards, step.unshaped
        self.terminal[reached], self.source[reached] = step.terminated, step.sources
        self._store(slots, step.observation)
        self.following[self.previous[reached]] = reached
        numbers = np.arange(self.added, self.added + len(rows))
        self.arrivals[numbers % self._size] = rows
        self.added += len(rows)
        if not self.hindsight:
            self.scale.observe(step.rewards)
            return
        episodes = self.episode[reached] % self._size
        new = self.episode_first[episodes] < 0
        # Of several values for one place, the last is the one that stays.
        self.episode_first[episodes[new][::-1]], self.episode_last[episodes] = numbers[new][::-1], numbers
        if len(self._infos):
            self._infos[reached] = np.array(step.infos or [pack_info({})] * len(rows), object)

    def _store(self, slots: Rows, observation: Seen) -> None:
        if isinstance(observation, np.ndarray):
            self.inputs[slots] = observation
        else:
            assert self.policy_input
            start, shrunk = time.perf_counter(), self.policy_input.shrink(observation)
            if self.frames:
                self.frames.append(shrunk, self.count - self._size)
            self._combine(slots, self.policy_input.see(shrunk, shrunk=True))
            self.encoding_seconds += time.perf_counter() - start
        self.count += len(slots)
        self._forget(self.count - self._size)

    @torch.inference_mode()
    def _combine(self, slots: Rows, seen: Mapping[str, Tensor]) -> None:
        """An input begins with its latent, so earlier rows hold the history."""
        assert self.policy_input
        latent = self.policy_input.latent(seen).numpy()
        self.inputs[slots, : latent.shape[1]] = latent
        chain = [slots]
        for _ in range(self.policy_input.history - 1):
            chain.append(self.previous[chain[-1]])
        history = self.inputs[np.array(chain).T[:, 1:], : latent.shape[1]].astype(np.float32, copy=False)
        parts = self.actions[slots], history, self.previous[slots] == slots
        self.inputs[slots] = self.policy_input.combine(seen, *map(torch.from_numpy, parts))[0].numpy()

    def _forget(self, before: int) -> None:
        """Drop the transitions that need any row before this one."""
        while before > 0 and len(self) and self.arrivals[self.oldest % self._size] < before + self._margin:
            self.oldest += 1

    def rows_with_frames(self, since: int = 0) -> Rows:
        """By their numbers, which count up for ever."""
        first = self.frames.first if self.frames else self.count
        return np.arange(max(since, first, self.count - self._size), self.count)

    def reached(self, transitions: Rows | None = None) -> Rows:
        """The slots that these transitions led to, or all that are held."""
        transitions = np.arange(self.oldest, self.added) if transitions is None else transitions
        return self.arrivals[transitions % self._size] % self._size

    def reencode(self, policy_input: PolicyInput, most: int, threads: int = 1) -> tuple[NDArray[Any], NDArray[Any]]:
        """Make every row anew with other encoders; those whose frames are gone go too. No episode may be in progress.

        Returns the inputs of at most `most` rows, before and after.
        """
        frames, rows = self.frames, self.rows_with_frames()
        assert frames
        frames.flush()
        parts = np.split(rows, range(ENCODED_AT_ONCE, len(rows), ENCODED_AT_ONCE))
        # All that can fail comes before the first row is changed.
        with ThreadPoolExecutor(threads) as pool:
            seen = list(pool.map(lambda part: policy_input.see(frames.read(part), shrunk=True), parts))
        self._forget(int(rows[0]))
        compared = self.reached()[:: -(-max(len(self), 1) // most)]
        before, self.policy_input = self.inputs[compared], policy_input
        for part, parts_seen in zip(parts, seen, strict=True):
            self._combine(part % self._size, parts_seen)
        return before, self.inputs[compared]

    def sample(self, updates: int, rows: int, gamma: float, n_steps: int = 1, demo_share: float = 0.0) -> Batch:
        """Batches for several updates, with replacement. A return stops early at its episode's end or newest row."""
        draws = self.rng.random((updates, rows))
        transitions = self.oldest + (draws * len(self)).astype(np.int64)
        if self.demos > self.oldest and (favoured := round(demo_share * rows)):
            transitions[:, :favoured] = self.oldest + draws[:, :favoured] * (self.demos - self.oldest)
        first = last = self.reached(transitions)
        returns, discounts = self.rewards[first], np.full(first.shape, gamma, np.float32)
        for _ in range(0 if self.hindsight else n_steps - 1):
            before, last = last, self.following[last]
            moved = last != before
            returns += self.rewards[last] * discounts * moved
            discounts[moved] *= gamma
        discounts[self.terminal[last]] = 0
        observations = self.inputs.take(np.concatenate([self.previous[first], last], 1), 0)
        if self.hindsight:
            returns = self._relabel(self.hindsight, observations, transitions, first)
        parts = observations, self.actions.take(first, 0), returns[..., None] * self.scale.value(), discounts[..., None]
        return Batch(*(torch.from_numpy(part.astype(np.float32, copy=False)) for part in parts))

    def _relabel(
        self, hindsight: Hindsight, observations: NDArray[Any], transitions: Rows, slots: Rows
    ) -> NDArray[Any]:
        episodes = self.episode[slots] % self._size
        # The envs' transitions are interleaved, and a recording's are not.
        stride = np.where(transitions < self.recorded, 1, self.envs)
        earlier = (transitions - np.maximum(self.episode_first[episodes], self.oldest)) // stride
        later = (self.episode_last[episodes] - transitions) // stride
        goals = self.reached(transitions + stride * hindsight.offsets(earlier, later, self.rng))
        infos = self._infos[slots.ravel()].tolist() if len(self._infos) else []
        rewards = hindsight.relabel(observations, self.inputs[goals, hindsight.achieved], infos)
        self.scale.observe(rewards.ravel())
        return rewards

    def state_dict(self) -> dict[str, Any]:
        """All that is held, without the rows that have never been written. The tables are not copied."""
        infos = self._infos[: self.count]
        return {
            "tables": {name: torch.from_numpy(getattr(self, name)[: self.count]) for name in (*_TABLES, *_INDEXES)},
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "infos": np.frombuffer(b"".join(infos), np.uint8),
            "info_ends": np.cumsum([0, *map(len, infos)]),
            "scale": self.scale.state_dict(),
            "random": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in (*_TABLES, *_INDEXES):
            getattr(self, name)[: len(state["tables"][name])] = state["tables"][name].numpy()
        for name in _COUNTERS:
            setattr(self, name, state["counters"][name])
        joined, ends = state["infos"].tobytes(), state["info_ends"].tolist()
        self._infos[: len(ends) - 1] = np.array([joined[a:b] for a, b in pairwise(ends)], object)
        self.scale.load_state_dict(state["scale"])
        self.rng.bit_generator.state = state["random"]
