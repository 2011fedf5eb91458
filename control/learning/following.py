"""Lets an off-policy algorithm learn, in its usual loop, from steps that a real env's driver has taken."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from stable_baselines3 import DQN

from ...data.envs.actions import ActionMap
from ..agent.policy import Policy
from ..pool_env import PoolVecEnv
from .driver import Advice
from .feed import Feed
from .off_policy import OffPolicy


class _Following(OffPolicy):
    """Goes before an algorithm among the bases. It "chooses" the action that was applied, so the replay holds that."""

    _greedy_policy: Callable[[ActionMap], Policy]

    @property
    def _pool_env(self) -> PoolVecEnv:
        env = self.env and self.env.unwrapped
        assert isinstance(env, PoolVecEnv)
        return env

    @property
    def _feed(self) -> Feed:
        feed = self._pool_env.source
        assert isinstance(feed, Feed)
        return feed

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        self._advise()
        super().learn(*args, **kwargs)
        self._feed.pause()
        return self

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """The env will not wait, so a learner that cannot keep up leaves updates out."""
        source = self._pool_env.source
        if not (isinstance(source, Feed) and source.behind):
            super().train(gradient_steps, batch_size)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        if not self._feed.behind:
            self._advise()
        applied = self._feed.upcoming().outcome.applied
        assert applied
        choice = applied.choice.reshape(1, *(self.action_space.shape or ()))
        return choice, choice

    def _advise(self) -> None:
        policy = self._greedy_policy(self._pool_env.pool.actions)
        if not policy.is_finite():
            raise FloatingPointError
        random = self.exploration_rate if isinstance(self, DQN) else 0.0
        self._feed.send(Advice(policy, 1.0 if self.num_timesteps < self.learning_starts else random))


@cache
def following(algorithm: type, greedy_policy: Callable[[Any, ActionMap], Policy]) -> Any:
    return type(algorithm.__name__, (_Following, algorithm), {"_greedy_policy": greedy_policy})
