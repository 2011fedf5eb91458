"""Env worker processes, one env each, that the stages of a run borrow in turn."""

import atexit
import itertools
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import wait
from typing import Any, Literal

import cloudpickle
import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ..errors import Fault, FaultError, LatentpilotError
from ..realtime.guard import Timing, stall_seconds
from ..realtime.limit import check_realtime, hands_off
from ..schema import Observation
from ..system.budget import stop_requested
from ..system.progress import say
from ..system.resources import default_workers
from .explore import Actor, Recorder, Row
from .player import LONGEST, Description, Outcome, Reply
from .process import CLOSE_SECONDS, Child, descendants
from .recipe import Recipe
from .worker import map_frames, serve

START_SECONDS = 120.0
# A time-out may have run out while Ctrl-Z held the workers too.
_WAKING_SECONDS = 0.5
# Decisions of each worker without an episode's end.
_WARN_AFTER = LONGEST // 10
_PURPOSES = ("collect", "train", "select", "check")


def env_seeds(seed: int, purpose: Literal["collect", "train", "select", "check"], count: int) -> list[int]:
    """Seeds of 2**30 and more, so that the small ones of `evaluate` are always fresh."""
    rng = np.random.default_rng([seed, _PURPOSES.index(purpose)])
    return rng.integers(2**30, 2**31, count).tolist()


def forwarded(error: str | Fault) -> LatentpilotError:
    """A worker's error, to be raised here."""
    return FaultError(error) if isinstance(error, Fault) else LatentpilotError(error)


class EnvPool(AbstractContextManager["EnvPool"]):
    """Copies of one env. Send a worker `reset` or `step`, do other work, then `receive` its reply.

    The frames in a reply are shared memory, valid until that worker's next command. Use it in a `with` block.
    In real time there is one worker, whatever is asked for, seeds are dropped, and `timing` counts the late steps.
    A `blind` pool draws nothing, and gives the state that rendered frames would hide.
    """

    def __init__(self, recipe: Recipe, workers: int | None = None, blind: bool = False) -> None:
        if recipe.realtime:
            check_realtime(recipe)
        self.recipe = recipe
        self.timing = Timing() if recipe.realtime else None
        # A real env is given time to finish its reset and to shut down, unless it has hung.
        self._grace = recipe.timeout if recipe.realtime else 0.0
        self.env_steps = self.episodes = 0
        self._workers: list[Child] = []
        # When each unanswered command was sent.
        self._pending: dict[int, float] = {}
        self._slots: list[list[Observation]] = []
        self._folder = tempfile.mkdtemp(prefix="latentpilot-")
        atexit.register(self.close)
        try:
            self._start(1 if recipe.realtime else workers or default_workers(), blind)
        except BaseException:
            self.close()
            raise

    def _start(self, workers: int, blind: bool) -> None:
        # A worker would not otherwise see an id that was registered in this process.
        spec, grace = cloudpickle.dumps(gym.registry.get(self.recipe.id)), self._grace or CLOSE_SECONDS
        group = "session" if self.recipe.realtime else "own"
        for _ in range(workers):
            self._workers.append(Child(serve, self.recipe, spec, blind, grace=grace, group=group))
        self.schema, self.actions, self.time_limit, self.fps, self.computes_reward, note = self._describe()
        if note:
            say(note)
        self._may_never_end = self.time_limit is None
        if self.recipe.realtime or blind:
            self._slots = [[{}, {}]] * workers
        # A file, not /dev/shm, which containers keep small. The system serves both from the same page cache.
        for index in range(len(self._slots), workers):
            path = os.path.join(self._folder, str(index))
            open(path, "xb").close()
            self._slots.append(map_frames(path, self.schema))
            self._call(index, "attach", path)
        # The mappings outlive the names, so even a killed run leaves no file behind. Windows must wait for `close`.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _describe(self) -> Description:
        timeout, descriptions, errors = max(START_SECONDS, self.recipe.timeout), [], []
        for index, worker in enumerate(self._workers):
            try:
                descriptions.append(self.answer(index, CLOSE_SECONDS if errors else timeout))
                worker.descendants = descendants(worker.process)
            except LatentpilotError as error:
                errors.append(error)
        if errors and descriptions:
            raise LatentpilotError(
                f"{errors[0]}\nAnother copy of it did start. If it serves one client, or holds a port: --workers 1"
            )
        if errors:
            raise errors[0]
        return descriptions[0]

    def __len__(self) -> int:
        return len(self._workers)

    def cpu_seconds(self) -> float:
        """The processor time that the workers have used."""
        return sum(sum(worker.process.cpu_times()[:2]) for worker in self._workers if worker.join(0) is None)

    def reset(self, index: int, seed: int, training: bool, with_state: bool = False, with_info: bool = False) -> None:
        """Start an episode. Training episodes follow the recipe's training-only rules, and restart by themselves."""
        if index in self._pending:
            self.receive(index)
        self.ask(index, "reset", seed, training, with_state, with_info)

    def step(self, index: int, choice: NDArray[Any]) -> None:
        # After Ctrl-C a stage may take a few more steps to finish, and a real env must not move in them.
        self.ask(index, "step", hands_off(self.actions) if self.recipe.realtime and stop_requested() else choice)

    def receive(self, index: int) -> Reply:
        reply: Reply = self.answer(index)
        self.count(reply.outcome)
        return reply.with_frames(self._slots[index])

    def rows(self, seeds: Sequence[int], actors: Sequence[Actor]) -> Iterator[list[Row]]:
        """What each decision completes, for ever. Envs take turns, so that a seed repeats."""
        numbers = itertools.count()
        recorders = [Recorder(self.schema, self.actions, actor, numbers) for actor in actors]
        for index, seed in enumerate(seeds):
            self.reset(index, seed, training=True, with_state=True)
        for index in itertools.cycle(range(len(seeds))):
            choice, complete = recorders[index].act(self.receive(index))
            # It steps again while its last frame is being written.
            self.step(index, choice)
            yield complete

    def count(self, outcome: Outcome) -> None:
        self.env_steps += outcome.steps
        self.episodes += outcome.episode is not None
        if self._may_never_end and not self.episodes and self.env_steps >= _WARN_AFTER * self.recipe.repeat * len(self):
            self._may_never_end = False
            say(
                f"warning: No episode of {self.recipe.id} has ended yet, and it has no time limit. Each is cut off "
                f"after {LONGEST * self.recipe.repeat:,} steps. For shorter ones: --max-episode-steps N"
            )
        if self.timing and outcome.applied:
            self.timing = self.timing.after(outcome.steps, outcome.applied)

    def rest(self) -> None:
        """Send a real env its neutral action now, as nobody will drive for a while."""
        if self.recipe.realtime:
            self.drain()
            self._call(0, "rest")

    def drain(self) -> None:
        """Count the steps of every reply that is still due, and drop it."""
        for index in list(self._pending):
            if isinstance(reply := self.answer(index), Reply):
                self.count(reply.outcome)
            else:
                self.env_steps += reply.env_steps

    def guest_pipe(self) -> Any:
        """A pipe through which another process can drive a real env. Closing the pool overrules it."""
        self.rest()
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._call(0, "admit", theirs)
        return ours

    def picture(self, index: int) -> NDArray[Any] | None:
        """The env's rendered picture, if it has one. No command may be pending."""
        return self._call(index, "player.picture")

    def breaches(self, index: int) -> list[Fault]:
        """Where the env's latest observation is not what it declares. No command may be pending."""
        return self._call(index, "player.breaches")

    def goal_rewards(self, achieved: NDArray[Any], desired: NDArray[Any], infos: list[bytes]) -> NDArray[Any]:
        """The env's `compute_reward` for a batch of goals and packed infos. No command may be pending."""
        return self._call(0, "player.goal_rewards", achieved, desired, infos)

    def ready(self, indices: Iterable[int]) -> list[int]:
        """Wait until some of these workers have replied, and say which."""
        pipes: dict[Any, int] = {self._workers[index].pipe: index for index in indices}
        longest = min(pipes, key=lambda pipe: self._pending[pipes[pipe]])
        deadline = self._pending[pipes[longest]] + self.recipe.timeout
        replied = wait(list(pipes), max(0, deadline - time.monotonic()))
        if time.monotonic() >= deadline and longest not in replied and not longest.poll(_WAKING_SECONDS):
            raise self._hung(self.recipe.timeout)
        return [pipes[pipe] for pipe in replied or [longest]]

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        self.ask(index, method, *arguments)
        return self.answer(index)

    def ask(self, index: int, method: str, *arguments: Any) -> None:
        """Call a method of the worker's `Server`, by its dotted name. `answer` gives its result."""
        try:
            self._workers[index].pipe.send((method, arguments))
        except OSError:
            raise self._died(index) from None
        self._pending[index] = time.monotonic()

    def answer(self, index: int, timeout: float | None = None) -> Any:
        try:
            error, result = self.listen(self._workers[index].pipe, timeout)
        except (EOFError, OSError):
            raise self._died(index) from None
        self._pending.pop(index, None)
        if error is not None:
            raise forwarded(error)
        return result

    def listen(self, pipe: Any, timeout: float | None = None) -> Any:
        """The next message that depends on the env, which has only so long for it."""
        timeout = timeout or self.recipe.timeout
        if not (pipe.poll(timeout) or pipe.poll(_WAKING_SECONDS)):
            raise self._hung(timeout)
        return pipe.recv()

    def _hung(self, seconds: float) -> LatentpilotError:
        self._grace = 0.0
        return LatentpilotError(
            f"{self.recipe.id} did not answer within {seconds:g} s. If it is that slow: --set env.timeout=SECONDS"
        )

    def _died(self, index: int) -> LatentpilotError:
        code = self._workers[index].join(1)
        return LatentpilotError(f"A process running {self.recipe.id} died (exit code {code}).")

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self._workers:
            with suppress(OSError):
                worker.pipe.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        if self.recipe.realtime and self._workers:
            self._let_it_stop(deadline + stall_seconds(self.recipe))
        try:
            for worker in self._workers:
                worker.join(deadline + self._grace - time.monotonic())
        finally:
            for worker in self._workers:
                worker.kill()
            self._slots.clear()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _let_it_stop(self, deadline: float) -> None:
        """No number of Ctrl-Cs may kill the worker before it has sent the neutral action."""
        while True:
            with suppress(KeyboardInterrupt):
                self._workers[0].join(deadline - time.monotonic())
                return

    def __exit__(self, *_: object) -> None:
        self.close()
