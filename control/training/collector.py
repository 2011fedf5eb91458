"""Where a training's steps come from: a pool of envs, or nowhere. `realtime/client.py` has the one for a real env."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...data.envs.explore import explorer_for
from ...data.envs.player import Episode
from ...data.envs.pool import EnvPool, env_seeds
from ...data.envs.worker import Reply, View
from ...data.schema import Observation, Schema
from ..agent.policy_input import standardised
from ..learners.learner import Decisions
from ..replay.replay import Seen, Source, Step

# Sensors are measured in this many random decisions, within a share of the budget.
_MEASURED, _MOST_OF_A_BUDGET, _EXPLORER_DECISIONS = 400, 0.05, 25


class Collector:
    """It has no env, so the learner has only what the replay held at the start. Its `steps` are the loop's turns."""

    # The most that one turn adds to `steps`.
    stride = 1

    def __init__(self) -> None:
        self.steps = 0

    @property
    def owed(self) -> int:
        """The decisions of one turn that the learner is to make its updates for."""
        return 1

    def reset(self) -> Seen | None:
        """Start an episode in each env."""

    def send(self, decisions: Decisions) -> None:
        """Set the envs going, and return at once."""

    def receive(self) -> Step | None:
        """Wait for the step. It has the actions that were really applied, and who chose them."""
        self.steps += 1

    def rest(self) -> None:
        """Give up the episodes in progress, so that the envs can be lent out."""


class PoolCollector(Collector):
    """Training episodes from a borrowed pool. `steps` are the env's own, and `episodes` lists those that have ended.

    `with_info` passes each step's packed info on, for `compute_reward`.
    """

    def __init__(self, pool: EnvPool, seed: int, with_info: bool = False) -> None:
        super().__init__()
        self.pool, self._seed, self._with_info = pool, seed, with_info
        self.stride, self.resets, self.waiting_seconds = len(pool) * pool.recipe.repeat, 0, 0.0
        self.episodes: list[tuple[int, Episode]] = []

    @property
    def owed(self) -> int:
        return len(self.pool)

    def reset(self) -> Observation:
        self.resets += 1
        for index, seed in enumerate(env_seeds(self._seed, "train", self.resets * len(self.pool))[-len(self.pool) :]):
            self.pool.reset(index, seed, training=True, with_info=self._with_info)
        return stack([self.pool.receive(index).view for index in range(len(self.pool))])

    def send(self, decisions: Decisions) -> None:
        if not np.isfinite(decisions.choices).all():
            raise FloatingPointError
        self._sent = decisions
        for index, choice in enumerate(decisions.choices):
            self.pool.step(index, choice)

    def use_encoder(self, path: Path) -> None:
        """Hear which file the replay's encoders are in. Only a collector that acts by itself needs them."""

    def _wait(self) -> tuple[list[Reply], Decisions]:
        return [self.pool.receive(index) for index in range(len(self.pool))], self._sent

    def receive(self) -> Step:
        start = time.perf_counter()
        replies, (choices, random) = self._wait()
        self.waiting_seconds += time.perf_counter() - start
        outcomes, ended = [reply.outcome for reply in replies], [i for i, reply in enumerate(replies) if reply.last]
        self.steps += sum(outcome.steps for outcome in outcomes)
        self.episodes += [(self.steps, outcome.episode) for outcome in outcomes if outcome.episode]
        rewards, unshaped, terminated = np.array([(each.reward, each.unshaped, each.terminated) for each in outcomes]).T
        return Step(
            stack([reply.last or reply.view for reply in replies] + [replies[index].view for index in ended]),
            np.array([each.applied.choice for each in outcomes if each.applied] or choices),
            rewards,
            unshaped,
            terminated > 0,
            np.where(random, Source.RANDOM, Source.AGENT),
            ended,
            [outcome.info for outcome in outcomes if outcome.info],
        )

    def measure_sensors(self, most_steps: float) -> Schema:
        """Sensors come in any unit, so play at random for a moment if there is one to measure."""
        pool = self.pool
        if all(sensor.first_class is not None for sensor in pool.schema.sensors.values()):
            return pool.schema
        explorers = [explorer_for(pool.actions, pool.recipe, self._seed + index) for index in range(len(pool))]
        decisions = min(_MEASURED, _MOST_OF_A_BUDGET * most_steps / pool.recipe.repeat)
        readings, observation = {key: [] for key in pool.schema.sensors}, self.reset()
        for count in range(max(2, int(decisions / len(pool)))):
            for explorer in explorers if count % _EXPLORER_DECISIONS == 0 else ():
                explorer.reset()
            for key, rows in readings.items():
                rows.append(observation[key])
            self.send(Decisions(np.array([explorer.act({}) for explorer in explorers]), np.ones(len(pool), bool)))
            observation: Any = self.receive().observation
        pool.rest()
        return standardised(pool.schema, {key: np.concatenate(rows) for key, rows in readings.items()})

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            (at, total, length, np.nan if won is None else won) for at, (total, length, won, *_) in self.episodes
        ]
        return {"env_steps": self.steps, "resets": self.resets, "episodes": np.array(episodes, float).reshape(-1, 4)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next reset then takes seeds that have not been played."""
        self.steps, self.resets = state["env_steps"], state["resets"]
        self.episodes = [
            (int(at), Episode(total, int(length), None if np.isnan(won) else bool(won)))
            for at, total, length, won in state["episodes"].tolist()
        ]


def stack(views: Sequence[View]) -> Observation:
    return {key: np.array([view.observation[key] for view in views]) for key in views[0].observation}
