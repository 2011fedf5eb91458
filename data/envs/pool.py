"""Env worker processes, one env each, that the stages of a run borrow in turn."""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, Literal

import cloudpickle
import numpy as np
import psutil
from numpy.typing import NDArray

from ..errors import Fault, FaultError, LatentpilotError
from ..realtime.guard import Timing, stall_seconds
from ..realtime.limit import check_realtime, hands_off
from ..schema import Observation
from ..system.budget import stop_requested
from ..system.resources import default_workers
from .make import registered_spec
from .player import Description, Outcome
from .recipe import Recipe
from .worker import Reply, map_frames, serve

START_SECONDS = 120.0
_CLOSE_SECONDS = 3.0
# A time-out may have run out while Ctrl-Z held the workers too.
_WAKING_SECONDS = 0.5
_PURPOSES = ("collect", "train", "select", "check")


def env_seeds(seed: int, purpose: Literal["collect", "train", "select", "check"], count: int) -> list[int]:
    """Seeds of 2**30 and more, so that the small ones of `evaluate` are always fresh."""
    rng = np.random.default_rng([seed, _PURPOSES.index(purpose)])
    return rng.integers(2**30, 2**31, count).tolist()


def forwarded(error: str | Fault) -> LatentpilotError:
    """A worker's error, to be raised here."""
    return FaultError(error) if isinstance(error, Fault) else LatentpilotError(error)


@contextmanager
def light_children() -> Iterator[None]:
    """Spawn workers that neither rerun the user's script nor start thread pools of their own."""
    limits = [name for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS") if name not in os.environ]
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    os.environ.update(dict.fromkeys(limits, "1"))
    mask = None
    if os.name == "posix":
        # Workers inherit the mask, so Ctrl-C cannot break their start. Starting the tracker later would lift it.
        resource_tracker.ensure_running()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        sys.modules["__main__"] = main
        for name in limits:
            del os.environ[name]


class EnvPool:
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
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        # When each unanswered command was sent.
        self._pending: dict[int, float] = {}
        self._slots: list[list[Observation]] = []
        self._folder = tempfile.TemporaryDirectory(prefix="latentpilot-", ignore_cleanup_errors=True)
        # Python waits for its children at exit, and they wait for their pipes to close.
        atexit.register(self.close)
        try:
            self._start(1 if recipe.realtime else workers or default_workers(), blind)
        except BaseException:
            self.close()
            raise

    def _start(self, workers: int, blind: bool) -> None:
        context = multiprocessing.get_context("spawn")
        spec = cloudpickle.dumps(registered_spec(self.recipe.id))
        with light_children():
            for _ in range(workers):
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(theirs, self.recipe, spec, blind))
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
        timeout = max(START_SECONDS, self.recipe.timeout)
        descriptions: list[Description] = [self.answer(index, timeout) for index in range(workers)]
        self.schema, self.actions, self.time_limit, self.fps, self.computes_reward = descriptions[0]
        if self.recipe.realtime or blind:
            self._slots = [[{}, {}]] * workers
        # A file, not /dev/shm, which containers keep small. The system serves both from the same page cache.
        for index in range(len(self._slots), workers):
            path = os.path.join(self._folder.name, str(index))
            open(path, "xb").close()
            self._slots.append(map_frames(path, self.schema))
            self.ask(index, "attach", path)
            self.answer(index)
        # The mappings outlive the names, so even a killed run leaves no file behind.
        self._folder.cleanup()

    def __len__(self) -> int:
        return len(self._pipes)

    def cpu_seconds(self) -> float:
        """The processor time that the workers have used."""
        return sum(
            sum(psutil.Process(process.pid).cpu_times()[:2]) for process in self._processes if process.is_alive()
        )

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

    def count(self, outcome: Outcome) -> None:
        self.env_steps += outcome.steps
        self.episodes += outcome.episode is not None
        if self.timing and outcome.applied:
            self.timing = self.timing.after(outcome.steps, outcome.applied)

    def rest(self) -> None:
        """Send a real env its neutral action now, as nobody will drive for a while."""
        if self.recipe.realtime:
            self.drain()
            self.ask(0, "rest")
            self.answer(0)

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
            self.ask(0, "admit", theirs)
            self.answer(0)
        return ours

    def picture(self, index: int) -> NDArray[Any] | None:
        """The env's rendered picture, if it has one. No command may be pending."""
        self.ask(index, "picture")
        return self.answer(index)

    def breaches(self, index: int) -> list[Fault]:
        """Where the env's latest observation is not what it declares. No command may be pending."""
        self.ask(index, "breaches")
        return self.answer(index)

    def goal_rewards(self, achieved: NDArray[Any], desired: NDArray[Any], infos: list[bytes]) -> NDArray[Any]:
        """The env's `compute_reward` for a batch of goals and packed infos. No command may be pending."""
        self.ask(0, "goal_rewards", achieved, desired, infos)
        return self.answer(0)

    def ready(self, indices: Iterable[int]) -> list[int]:
        """Wait until some of these workers have replied, and say which."""
        pipes = {self._pipes[index]: index for index in indices}
        longest = min(pipes, key=lambda pipe: self._pending[pipes[pipe]])
        deadline = self._pending[pipes[longest]] + self.recipe.timeout
        replied = wait(list(pipes), max(0, deadline - time.monotonic()))
        if time.monotonic() >= deadline and longest not in replied and not longest.poll(_WAKING_SECONDS):
            raise self._hung(self.recipe.timeout)
        return [pipes[pipe] for pipe in replied or [longest]]

    def ask(self, index: int, method: str, *arguments: Any) -> None:
        """Call a method of the worker's `Server`. `answer` gives its result."""
        try:
            self._pipes[index].send((method, arguments))
        except OSError:
            raise self._died(index) from None
        self._pending[index] = time.monotonic()

    def answer(self, index: int, timeout: float | None = None) -> Any:
        try:
            error, result = self.listen(self._pipes[index], timeout)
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
        self._processes[index].join(1)
        return LatentpilotError(
            f"A process running {self.recipe.id} died (exit code {self._processes[index].exitcode})."
        )

    def close(self) -> None:
        atexit.unregister(self.close)
        for pipe in self._pipes:
            with suppress(OSError):
                pipe.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        if self.recipe.realtime:
            self._let_it_stop(deadline + stall_seconds(self.recipe))
        try:
            for process in self._processes:
                process.join(max(0, deadline + self._grace - time.monotonic()))
        finally:
            for process in self._processes:
                process.kill()
                process.join()
            self._slots.clear()
            self._folder.cleanup()

    def _let_it_stop(self, deadline: float) -> None:
        """No number of Ctrl-Cs may kill the worker before it has sent the neutral action."""
        while any(process.is_alive() for process in self._processes) and time.monotonic() < deadline:
            with suppress(KeyboardInterrupt):
                self._processes[0].join(max(0, deadline - time.monotonic()))

    def __enter__(self) -> "EnvPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
