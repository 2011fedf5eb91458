"""A wall-clock env that logs all that is done to it and can break down, and a way to read its log."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete

from latentpilot.data.envs.examples.puck import Puck
from latentpilot.data.envs.examples.reach import MOVES
from latentpilot.data.envs.recipe import Recipe

# Not the middle of the range, so that only the true neutral action passes for it.
NEUTRAL = [0.25, -0.5]
MAX_CHANGE = 0.125
PATIENCE = 120


class Logged(Puck):
    """While a file named after a fault lies beside the log, it has that fault."""

    def __init__(self, folder, discrete=False):
        self._folder, self._discrete = Path(folder), discrete
        self._note("make")
        super().__init__(port=self._folder.parent.name + self._folder.name)
        if discrete:
            self.action_space = Discrete(len(MOVES))

    def _note(self, event, value=None):
        with open(self._folder / "log", "a") as log:
            log.write(json.dumps([event, value, time.monotonic()]) + "\n")

    def _has(self, fault):
        return (self._folder / fault).exists()

    def reset(self, *, seed=None, options=None):
        self._note("reset", seed)
        self._frame, info = super().reset(seed=seed)
        return self._frame, info

    def step(self, action):
        if self._has("deaf"):
            raise OSError("the cable is out")
        self._note("step", np.asarray(action).tolist())
        if self._has("raise") and action.tolist() != NEUTRAL:
            raise OSError("the motor is too hot")
        while self._has("hang"):
            time.sleep(0.01)
        frame, *rest, info = super().step(MOVES[action] if self._discrete else action)
        self._frame = self._frame if self._has("freeze") else frame
        return self._frame, *rest, info | {"volts": 7.4}

    def close(self):
        self._note("close")
        super().close()


class Robot:
    """A test's view of one `Logged` env."""

    id = f"{__file__}:Logged"

    def __init__(self, folder):
        self.folder = folder

    def recipe(self, discrete=False, **changes):
        usual = {"realtime": True, "hz": 200, "neutral": tuple(NEUTRAL), "max_change": MAX_CHANGE}
        return Recipe(self.id, {"folder": str(self.folder), "discrete": discrete}, **usual | changes)

    def options(self, hz=100):
        real = ["--realtime", "--hz", hz, "--neutral", ",".join(map(str, NEUTRAL)), "--max-change", MAX_CHANGE]
        return [self.id, "--env-arg", f"folder={self.folder}", *real]

    @contextmanager
    def command(self, name, *words, hz=100, env=None):
        """The real command, in a process group of its own as in a terminal."""
        line = [sys.executable, "-m", "latentpilot.cli", name, *self.options(hz), *words, "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(list(map(str, line)), start_new_session=True, env=env, **pipes) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    @contextmanager
    def fault(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def log(self):
        path = self.folder / "log"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def actions(self):
        return [value for event, value, _ in self.log() if event == "step"]

    def moves(self):
        return [action for action in self.actions() if action != NEUTRAL]

    def move_on(self, count):
        goal = len(self.moves()) + count
        until(lambda: len(self.moves()) >= goal)

    def assert_safe(self):
        """One env, never seeded, within its limit but for stops, and at rest before each reset and at the end."""
        until(lambda: self.log()[-1][0] == "close")
        log = [entry[:2] for entry in self.log()]
        assert [event for event, _ in log].count("make") == 1
        assert log[1] == ["reset", None]
        for before, (event, value) in pairwise(log[1:]):
            if event != "step":
                assert before == ["step", NEUTRAL] and value is None
            elif value != NEUTRAL:
                assert np.abs(np.subtract(value, before[1] or NEUTRAL)).max() <= MAX_CHANGE + 1e-6


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
