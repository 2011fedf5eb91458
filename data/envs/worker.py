"""The process that owns one env. Frames leave through shared memory, everything else through a pipe.

A real env's frames take the pipe too, so that a second process can drive it through a pipe of its own.
"""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import Fault, FaultError, LatentpilotError
from ..realtime.guard import Guard
from ..schema import Observation, Schema
from ..system.resources import keep_freed_memory
from .make import allow_headless, make_env
from .player import Outcome, Player
from .recipe import Recipe

Packers = Mapping[str, Callable[[NDArray[Any]], Any]]


def copied(parts: Observation) -> Observation:
    return {key: value if isinstance(value, bytes) else value.copy() for key, value in parts.items()}


class View(NamedTuple):
    """One moment of an env: the agent's inputs, and the state that is hidden from it."""

    observation: Observation
    state: Observation


class Reply(NamedTuple):
    """In training, an env restarts by itself: `view` then opens the next episode, and `last` closed the old one."""

    view: View
    outcome: Outcome
    last: View | None = None

    def with_frames(self, slots: list[Observation]) -> "Reply":
        for view, frames in zip((self.view, self.last), slots, strict=True):
            if view is not None:
                view.observation.update(frames | view.observation)
        return self


def map_frames(path: str, schema: Schema) -> list[Observation]:
    """Two slots of frames in a shared file: the current ones, and an ended episode's last."""
    fields = [(key, spec.dtype, spec.shape) for key, spec in schema.cameras.items()]
    slots = np.asarray(np.memmap(path, np.dtype(fields, align=True), "r+", shape=2))
    return [{key: slots[key][slot] for key in schema.cameras} for slot in range(2)]


class Server:
    def __init__(self, recipe: Recipe, spec: bytes, blind: bool, cleanup: ExitStack) -> None:
        self.recipe = recipe
        # The spec comes from our own parent process, never from a file. Reading it may import the env's package.
        allow_headless()
        env = make_env(recipe, pickle.loads(spec))
        cleanup.callback(env.close)
        self.guard = Guard(env, recipe) if recipe.realtime else None
        if self.guard:
            cleanup.callback(self.guard.close)
        self.player = Player(env, recipe, self.guard, blind)
        self.description = self.player.describe()
        self._with_state = False
        self.guests: list[Any] = []
        cameras = self.description.schema.cameras.items()
        self.slots = [{key: np.empty(spec.shape, spec.dtype) for key, spec in cameras} for _ in range(2)]

    def admit(self, pipe: Any) -> None:
        self.guests.append(pipe)

    def rest(self) -> None:
        if self.guard:
            self.guard.rest()

    def attach(self, path: str) -> None:
        self.slots = map_frames(path, self.description.schema)

    def reset(self, seed: int, training: bool, with_state: bool, with_info: bool, pack: Packers | None = None) -> Reply:
        """The cameras in `pack` are compressed into each reply, and not copied to their slots."""
        self._pack = pack or {}
        self._with_state, self.player.with_info = with_state, with_info
        self.player.reset(seed, training)
        return Reply(self._publish(0), Outcome())

    def step(self, choice: NDArray[Any]) -> Reply:
        outcome, last = self.player.step(choice), None
        if outcome.episode and self.player.training:
            last = self._publish(1)
            self.player.reset(None, training=True)
        reply = Reply(self._publish(0), outcome, last)
        if outcome.episode and not last:
            self.rest()
        return reply

    def start_wandering(self, seed: int, most: int) -> Any:
        from .rows import RandomCollector

        self._wanderer = RandomCollector(self, seed)
        return self.wander(most)

    def wander(self, most: int) -> Any:
        return self._wanderer.stint(most)

    def picture(self) -> NDArray[Any] | None:
        return self.player.picture()

    def breaches(self) -> list[Fault]:
        return self.player.breaches()

    def goal_rewards(self, achieved: NDArray[Any], desired: NDArray[Any], infos: list[bytes]) -> NDArray[Any]:
        return self.player.goal_rewards(achieved, desired, infos)

    def _publish(self, slot: int) -> View:
        observation = self.player.observe()
        for key, shared in self.slots[slot].items():
            frame = observation.pop(key)
            if frame.shape != shared.shape or not np.can_cast(frame.dtype, shared.dtype, "same_kind"):
                problem = (
                    f'"{key}" in {self.recipe.id} is declared as {shared.dtype} {shared.shape}, but the env gave '
                    f"{frame.dtype} {frame.shape}."
                )
                kind = "dtype" if frame.shape == shared.shape else "shape"
                raise FaultError(Fault(kind, problem, "Make its observation_space match its frames.", fatal=True))
            if key in self._pack:
                observation[key] = self._pack[key](frame.astype(shared.dtype, copy=False))
            else:
                np.copyto(shared, frame)
        if self.guard:
            self.guard.see(self.slots[slot].values())
            observation |= self.slots[slot]
        # Copied, because an env may reuse these arrays when it restarts.
        parts = observation, self.player.state() if self._with_state else {}
        return View(*map(copied, parts))


def leave_signals_to_parent() -> None:
    """The parent decides what a signal means, and then closes the pipe."""
    for name in ("SIGINT", "SIGHUP", "SIGTERM"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def serve(pipe: Any, recipe: Recipe, spec: bytes, blind: bool) -> None:
    """Answer (method, arguments) with (error, result) until the pipe closes."""
    leave_signals_to_parent()
    # What an env prints must not mix with a command's JSON.
    os.dup2(2, 1)
    if recipe.realtime:
        _outlive_parent(recipe.timeout)
    elif hasattr(os, "nice"):
        # The learner is the serial part, so it goes first.
        os.nice(5)
    keep_freed_memory()
    with ExitStack() as cleanup, suppress(EOFError, OSError):
        try:
            server = Server(recipe, spec, blind, cleanup)
        except Exception as error:
            pipe.send((_explain(error, recipe), None))
            return
        pipe.send((None, server.description))
        while True:
            ready = server.guard.wait([pipe, *server.guests]) if server.guard else [pipe]
            if pipe in ready:
                _answer(pipe, server, recipe)
                continue
            try:
                _answer(ready[0], server, recipe)
            except (EOFError, OSError):
                server.rest()
                server.guests.remove(ready[0])


def _answer(pipe: Any, server: Server, recipe: Recipe) -> None:
    method, arguments = pipe.recv()
    try:
        answer = None, getattr(server, method)(*arguments)
    except Exception as error:
        server.rest()
        answer = _explain(error, recipe), None
    pipe.send(answer)


def _outlive_parent(seconds: float) -> None:
    """Stay to stop the env when the command is suspended or killed, but do not hold a stuck one for ever."""
    if hasattr(os, "setsid"):
        os.setsid()

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            time.sleep(seconds)
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def _explain(error: Exception, recipe: Recipe) -> str | Fault:
    if isinstance(error, FaultError):
        return error.fault
    if isinstance(error, LatentpilotError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{recipe.id} raised {type(error).__name__}: {error}\n(in {place.name}, {place.filename}:{place.lineno})"
