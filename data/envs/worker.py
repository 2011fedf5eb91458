"""The process that owns one env. Frames leave through shared memory, everything else through a pipe.

A real env's frames take the pipe too, so that a second process can drive it through a pipe of its own.
"""

import itertools
import os
import pickle
import random
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from ..dataset.shard import Deflater
from ..errors import Fault, FaultError, LatentpilotError
from ..realtime.guard import Guard
from ..schema import Observation, Schema
from ..system.resources import keep_freed_memory
from .explore import Chunk, Explorer, Recorder
from .make import make_env, surroundings
from .player import Outcome, Player, Reply, View, copied
from .process import descendants, end
from .recipe import Recipe

# A worker that explores hands over at least this often. It is all that is lost if its env crashes.
_CHUNK_SECONDS, _CHUNK_FRAMES = 0.1, 64


def map_frames(path: str, schema: Schema) -> list[Observation]:
    """Two slots of frames in a shared file: the current ones, and an ended episode's last."""
    fields = [(key, spec.dtype, spec.shape) for key, spec in schema.cameras.items()]
    slots = np.asarray(np.memmap(path, np.dtype(fields, align=True), "r+", shape=2))
    return [{key: slots[key][slot] for key in schema.cameras} for slot in range(2)]


def _seed_globals(seed: int) -> None:
    """Many envs draw from these, and not from the generator that `reset` seeds."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _close(env: Any) -> None:
    # Closing may end a launcher, and leave what it launched with no parent to be found by.
    started = descendants(psutil.Process())
    env.close()
    end(started)


class Server:
    """What a pool may ask of its worker."""

    def __init__(self, recipe: Recipe, spec: bytes, blind: bool, cleanup: ExitStack) -> None:
        self.recipe = recipe
        cleanup.enter_context(surroundings(recipe))
        # The spec comes from our own parent process, never from a file. Reading it may import the env's package.
        env = make_env(recipe, pickle.loads(spec))
        cleanup.callback(_close, env)
        self.guard = Guard(env, recipe) if recipe.realtime else None
        if self.guard:
            cleanup.callback(self.guard.close)
        self.player = Player(env, recipe, self.guard, blind)
        self.description = self.player.describe()
        self._cameras = cameras = self.description.schema.cameras
        self.slots = [{key: np.empty(spec.shape, spec.dtype) for key, spec in cameras.items()} for _ in range(2)]
        self.guests: list[Any] = []

    def admit(self, pipe: Any) -> None:
        self.guests.append(pipe)

    def rest(self) -> None:
        if self.guard:
            self.guard.rest()

    def attach(self, path: str) -> None:
        self.slots = map_frames(path, self.description.schema)

    def reset(self, seed: int, training: bool, with_state: bool, with_info: bool, pack: bool = False) -> Reply:
        """With `pack`, frames of bytes are compressed into each reply. The writer must measure the range of others."""
        self._deflaters = {key: Deflater() for key, spec in self._cameras.items() if pack and spec.dtype == "uint8"}
        self._with_state, self.player.with_info = with_state, with_info
        if not self.guard:
            _seed_globals(seed)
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

    def start_wandering(self, seed: int, most: int) -> Chunk:
        """Explore from within, and compress the frames here. `wander` gives the chunks after the first."""
        schema, actions, *_ = self.description
        self._recorder = Recorder(schema, actions, Explorer(actions, seed + 1), itertools.count())
        self._advance = partial(self.reset, seed, training=True, with_state=True, with_info=False, pack=True)
        return self.wander(most)

    def wander(self, most: int) -> Chunk:
        until, rows, steps = time.monotonic() + _CHUNK_SECONDS, [], 0
        while len(rows) < min(most, _CHUNK_FRAMES) and time.monotonic() < until:
            reply = self._advance().with_frames(self.slots)
            choice, complete = self._recorder.act(reply)
            self._advance = partial(self.step, choice)
            rows, steps = rows + complete, steps + reply.outcome.steps
        return Chunk(rows[:most], steps)

    def _publish(self, slot: int) -> View:
        observation: dict[str, Any] = self.player.observe()
        for key, shared in self.slots[slot].items():
            frame = observation.pop(key)
            if frame.shape != shared.shape or not np.can_cast(frame.dtype, shared.dtype, "same_kind"):
                problem = (
                    f'"{key}" in {self.recipe.id} is declared as {shared.dtype} {shared.shape}, but the env gave '
                    f"{frame.dtype} {frame.shape}."
                )
                kind = "dtype" if frame.shape == shared.shape else "shape"
                raise FaultError(Fault(kind, problem, "Make its observation_space match its frames.", fatal=True))
            if deflate := self._deflaters.get(key):
                observation[key] = deflate(self._cameras[key].channels_last(frame.astype(np.uint8, copy=False)[None]))
            else:
                np.copyto(shared, frame)
        if self.guard:
            self.guard.see(self.slots[slot])
            observation |= self.slots[slot]
        # Copied, because an env may reuse these arrays when it restarts.
        parts = observation, self.player.state() if self._with_state else {}
        return View(*map(copied, parts))


def serve(pipe: Any, recipe: Recipe, spec: bytes, blind: bool) -> None:
    """Answer (method, arguments) with (error, result) until the pipe closes."""
    if not recipe.realtime and hasattr(os, "nice"):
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
                _answer(pipe, server)
                continue
            try:
                _answer(ready[0], server)
            except (EOFError, OSError):
                server.rest()
                server.guests.remove(ready[0])


def _answer(pipe: Any, server: Server) -> None:
    method, arguments = pipe.recv()
    try:
        answer = None, attrgetter(method)(server)(*arguments)
    except Exception as error:
        server.rest()
        answer = _explain(error, server.recipe), None
    pipe.send(answer)


def _explain(error: Exception, recipe: Recipe) -> str | Fault:
    if isinstance(error, FaultError):
        return error.fault
    if isinstance(error, LatentpilotError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{recipe.id} raised {type(error).__name__}: {error}\n(in {place.name}, {place.filename}:{place.lineno})"
