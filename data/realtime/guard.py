"""Stands between a real env and whoever drives it: keeps the clock and the limit, and sends the neutral action."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ..envs.actions import map_actions
from ..envs.recipe import Recipe
from ..errors import Fault, FaultError, LatentpilotError
from ..schema import Observation, checksum
from ..system.progress import say
from .limit import Limit

# Of a period: a step that is sent this long after its tick is late.
_LATE = 0.25
# Unless env.stall_seconds is set, an action stays in force for the longer of these.
_STALL_SECONDS, _STALL_PERIODS = 0.25, 2
_WATCH_SECONDS = 0.02
_LAST_TRIES = 3


def stall_seconds(recipe: Recipe) -> float:
    assert recipe.hz
    return recipe.stall_seconds or max(_STALL_SECONDS, _STALL_PERIODS / recipe.hz)


class Applied(NamedTuple):
    """What a decision really did, as a choice and as the env's action, and what went wrong with its timing."""

    choice: NDArray[Any]
    action: Any
    late_steps: int
    stalls: int


@dataclass(frozen=True)
class Timing:
    """A real env's control steps. In a stall, the camera or the policy failed and the neutral action took over."""

    steps: int = 0
    late_steps: int = 0
    stalls: int = 0

    def after(self, steps: int, applied: Applied) -> "Timing":
        return Timing(self.steps + steps, self.late_steps + applied.late_steps, self.stalls + applied.stalls)


class Guard:
    """The only caller of a real env's `reset` and `step`. Call `wait` whenever idle, and `close` at the end.

    Every action has a deadline, at which the neutral one replaces it. If the env's own thread is stuck then, a
    watchdog thread calls `step` beside it: Gymnasium has no other way to send an action.
    """

    def __init__(self, env: gym.Env[Any, Any], recipe: Recipe) -> None:
        assert recipe.hz
        self._env, self._recipe, self._period = env, recipe, 1 / recipe.hz
        self._actions = map_actions(env.action_space, recipe)
        self._limit = Limit(self._actions, recipe)
        self.choice = self._limit.last
        self._patience = stall_seconds(recipe)
        if self._patience <= self._period:
            raise LatentpilotError(f"env.stall_seconds must be longer than one step, which takes {self._period:g} s.")
        # With "hold" and no home, there is none until an episode's first action.
        self.neutral = self._sent = self._limit.opening
        # Guards all that follows, and is held while a neutral action is on its way.
        self._lock = threading.RLock()
        # Infinite while the env is known to be at rest.
        self._deadline = math.inf
        self._tick: float | None = None
        self._failure: LatentpilotError | None = None
        # What the neutral steps since the last decision led to.
        self._stopped, self._owed = False, 0.0
        self._ending: tuple[Any, ...] | None = None
        self._late_steps = self._stalls = 0
        self._checksum, self._blind_seconds, self._pushed, self._frozen = 0, 0.0, False, False
        self._warned: set[str] = set()
        threading.Thread(target=self._watch, daemon=True).start()

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """The seed is dropped, as a real env cannot be replayed."""
        with self._lock:
            self.rest()
            self._raise_failure()
            self._limit.reset()
            self.neutral, self._tick = self._limit.opening, None
            self._stopped, self._owed, self._ending, self._pushed = False, 0.0, None, False
            try:
                return self._env.reset()
            finally:
                self._deadline = time.monotonic() + self._patience

    def step(self, choice: NDArray[Any]) -> tuple[Any, ...]:
        """Send a choice at the next tick, as far as the limit allows."""
        self._keep_time()
        with self._lock:
            self._raise_failure()
            self._stalls += self._stopped
            result = self._ending
            action = self._admit(choice)
            self._stopped, self._deadline = False, time.monotonic() + self._patience
        try:
            result = result or self._env.step(action)
        finally:
            with self._lock:
                if self._stopped:
                    # The stuck call may have sent its action after the watchdog's.
                    self._deadline = 0
                    self.rest()
                owed, self._owed = self._owed, 0.0
        return result[0], np.asarray(result[1]) + owed, *result[2:]

    def _keep_time(self) -> None:
        now = time.monotonic()
        if self._tick is None:
            self._tick = now + self._period
            return
        time.sleep(max(0, self._tick - now))
        sent = time.monotonic()
        late = sent - self._tick > _LATE * self._period
        self._late_steps += late
        # Lost time is never made up with hurried steps.
        self._tick = (sent if late or now > self._tick else self._tick) + self._period

    def _admit(self, choice: NDArray[Any]) -> Any:
        # A choice that comes after a stall was made for a moment that has passed.
        blind = (self._stopped or self._frozen) and self.neutral is not None
        if blind or not np.isfinite(choice).all():
            if self.neutral is None:
                raise LatentpilotError("The first action of an episode is not a number, and there is none to hold.")
            self._limit.stop()
            self._sent = self.neutral
        else:
            self._sent = self._actions.to_env(self._limit(choice))
        self.choice = self._limit.last
        self._pushed = self.neutral is None or not np.array_equal(self._sent, self.neutral)
        if self._limit.holds:
            self.neutral = self._sent
        return self._actions.nested(self._sent)

    def take_applied(self) -> Applied:
        """The latest step's action, and the counts since the last call."""
        applied = Applied(self.choice, self._sent, self._late_steps, self._stalls)
        self._late_steps = self._stalls = 0
        return applied

    def see(self, frames: Observation) -> None:
        """Note a decision's frames. A camera that hangs often repeats its last one, to the bit."""
        picture, most = checksum(frames), self._recipe.frozen_seconds
        if picture != self._checksum:
            self._checksum, self._blind_seconds = picture, 0.0
        elif self._pushed or self._frozen:
            self._blind_seconds += self._recipe.repeat * self._period
        was, self._frozen = self._frozen, 0 < most <= self._blind_seconds
        if not self._frozen:
            return
        self._stalls += not was
        problem = f"The picture of {self._recipe.id} has stopped changing, so it gets only the neutral action."
        fix = "Check the camera. If this is a simulator that may stand still: --set env.frozen_seconds=0"
        if self._blind_seconds > most + self._recipe.timeout:
            raise FaultError(Fault("frozen", problem, fix, fatal=True))
        self._warn(f"{problem} {fix}")

    def wait(self, pipes: Sequence[Any]) -> list[Any]:
        """Wait for a command. Meanwhile this thread keeps the deadline, as an env may be tied to it."""
        with self._lock:
            while True:
                left = self._deadline - time.monotonic()
                if left <= 0:
                    self.rest()
                elif ready := wait(pipes, left if math.isfinite(left) else None):
                    return ready

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if time.monotonic() > self._deadline:
                    self.rest()

    def rest(self) -> None:
        """Send the neutral action now, unless it is in force. If the env raises, the next step or reset says so."""
        with self._lock:
            if math.isinf(self._deadline) or self.neutral is None:
                self._deadline = math.inf
                return
            self._stopped, self._deadline = True, time.monotonic() + self._patience
            self._limit.stop()
            try:
                observation, reward, *rest = self._env.step(self._actions.nested(self.neutral))
                self._deadline = math.inf
                self._owed += float(np.asarray(reward).item())
                if rest[0] or rest[1]:
                    self._ending = observation, 0.0, *rest
            except Exception as error:
                self._failure = LatentpilotError(
                    f"{self._recipe.id} raised {type(error).__name__} when it was sent the neutral action: {error}\n"
                    "It may still be moving. Its step() must take an action at any time, after an episode's end too."
                )

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            with suppress(OSError):
                say(f"warning: {message}")

    def close(self) -> None:
        with self._lock:
            for _ in range(_LAST_TRIES):
                self.rest()
            if math.isfinite(self._deadline):
                self._deadline = math.inf
                self._warn(str(self._failure))
