"""Run an off-policy algorithm's updates while its envs take their next step."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn


class Overlap(VecEnvWrapper):
    """Works off queued updates between `step_async` and `step_wait`.

    Which updates run in which step depends on counts alone, never on the clock, so a seed repeats.
    `run` is given the queued items of one step at a time. `prepare` is given their number, while the envs are at rest.
    """

    def __init__(self, venv: VecEnv, run: Callable[[Sequence[int]], None], prepare: Callable[[int], None]) -> None:
        super().__init__(venv)
        self._run, self._prepare = run, prepare
        self._queue: deque[int] = deque()
        self._share = 0

    def defer(self, updates: Sequence[int], steps: int) -> None:
        """Queue updates, to be spread over the next `steps` steps."""
        self._queue.extend(updates)
        self._share = -(-len(self._queue) // steps)

    def flush(self) -> None:
        """Run whatever is still queued."""
        self._work(self._take(len(self._queue)))

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        updates = self._take(min(self._share, len(self._queue)))
        self.step_async(actions)
        try:
            self._work(updates)
        finally:
            # Even after Ctrl-C: the envs' next command would otherwise read this step's reply.
            result = self.step_wait()
        return result

    def _take(self, count: int) -> list[int]:
        if count:
            self._prepare(count)
        return [self._queue.popleft() for _ in range(count)]

    def _work(self, updates: list[int]) -> None:
        if updates:
            self._run(updates)
