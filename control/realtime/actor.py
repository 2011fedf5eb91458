"""The process that drives a real env while another learns. It waits for the env, and never for the learner."""

import gc
import math
import os
import pickle
import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from ...ae.store import load_encoders
from ...data.envs.explore import SmoothExplorer
from ...data.envs.worker import Reply
from ...data.realtime.limit import hands_off
from ...data.schema import Observation
from ..agent.agent import Agent, Interface, Pilot
from ..agent.policy import Policy

# If the learner falls this far behind, it is taken for dead: driving waits, and so the env is stopped.
_BACKLOG_SECONDS = 20.0
# Random play takes over, or gives way, for this long at a time.
_TURN_SECONDS = 0.3


class PolicyUpdate(NamedTuple):
    """How to drive from now on. `random` is the share of the time in which exploration alone does."""

    policy: Policy
    random: float


class Report(NamedTuple):
    """What the env answered, when by the system's monotonic clock, and whether to a random choice."""

    reply: Reply
    time: float
    random: bool


class _Refused(Exception):
    """Holds an error of the env, for the learner to raise."""


class _Actor:
    """Takes a `PolicyUpdate`, an encoder's path and a seed to start with, "pause" and "let go".

    Sends (error, report), with no report at a pause.
    """

    def __init__(self, learner: Any, env: Any, interface: Interface, noise: float) -> None:
        self._learner, self._env, self._noise = learner, env, noise
        self._recipe, self._actions = interface.recipe, interface.actions
        assert self._recipe.hz
        rate = self._recipe.hz / self._recipe.repeat
        self._turn, self._decisions, self._coin, self._random = math.ceil(_TURN_SECONDS * rate), 0, 0.0, False
        # The env's own process applies the limit, after the noise has been added.
        self._unlimited = replace(interface, recipe=replace(self._recipe, max_change=None))
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox: queue.Queue[tuple[Any, Report | None]] = queue.Queue(math.ceil(_BACKLOG_SECONDS * rate))
        self._let_go = False

    def listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                # It comes from our own parent process, never from a file.
                message = pickle.loads(self._learner.recv_bytes())
                if isinstance(message, PolicyUpdate):
                    self._update = message
                elif message == "let go":
                    self._let_go = True
                else:
                    self._orders.put(message)
        # The learner has gone. The env's process sees this one go, and stops the env.
        os._exit(0)

    def tell(self) -> None:
        with suppress(OSError):
            while True:
                self._learner.send(self._outbox.get())

    def serve(self) -> None:
        try:
            while True:
                self._drive(*self._orders.get())
                self._orders.get()
                self._ask("rest")
                self._outbox.put((None, None))
        except _Refused as error:
            self._outbox.put((error.args[0], None))
        except Exception as error:
            self._env.close()
            self._outbox.put((f"Driving failed with {type(error).__name__}: {error}", None))

    def _drive(self, encoder: Path, seed: int) -> None:
        self._agent = Agent(self._unlimited, load_encoders(encoder), self._update.policy)
        self._pilot = Pilot(self._agent)
        self._explorer, self._rng = SmoothExplorer(self._actions, self._recipe, seed), np.random.default_rng(seed + 1)
        # A full collection among torch's objects would take longer than a control step.
        gc.freeze()
        reply: Reply = self._ask("reset", None, True, False, False)
        while self._orders.empty():
            self._outbox.put((None, Report(reply, time.monotonic(), self._random)))
            if reply.last or not reply.outcome.applied:
                self._pilot.reset()
                self._explorer.reset()
            else:
                self._pilot.follow(reply.outcome.applied.choice)
            reply = self._ask("step", self._choose(reply.view.observation))
        self._outbox.put((None, Report(reply, time.monotonic(), self._random)))

    def _choose(self, observation: Observation) -> NDArray[Any]:
        policy, random = self._update
        self._agent.policy.layers = policy.layers
        greedy, wander = self._pilot.act(observation), self._explorer.act(observation)
        if self._decisions % self._turn == 0:
            self._coin = self._rng.random()
        self._decisions, self._random = self._decisions + 1, self._coin < random
        if self._let_go:
            return hands_off(self._actions)
        if self._random:
            return wander
        return greedy if self._actions.classes else greedy + self._noise * wander

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            self._env.send((method, arguments))
            error, result = self._env.recv()
        except (EOFError, OSError):
            error, result = f"The process running {self._recipe.id} died.", None
        if error is not None:
            raise _Refused(error)
        return result


def drive(learner: Any, *arguments: Any) -> None:
    """Follow the learner's orders until its pipe closes."""
    torch.set_num_threads(1)
    actor = _Actor(learner, *arguments)
    threading.Thread(target=actor.tell, daemon=True).start()
    threading.Thread(target=actor.serve, daemon=True).start()
    actor.listen()
