"""Envs that are built, seeded and ended in ways of their own."""

import json
import multiprocessing
import os
import random
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from latentpilot.data.envs.examples import Reach


class Gripper(Reach):
    """Checks each action, and pays its tool's number."""

    def __init__(self):
        super().__init__()
        hand = spaces.Tuple([spaces.Discrete(3, start=4), spaces.MultiBinary(1)])
        self.action_space = spaces.Dict([("move", spaces.Box(-2, 2, (2,))), ("hand", hand)])

    def step(self, action):
        assert action in self.action_space
        frame, _, *rest = super().step(action["move"] / 2)
        return frame, float(action["hand"][0]), *rest


class Rendered(Reach):
    """Observes a state, a part of which varies in length, and renders a Pillow image."""

    def __init__(self, mode="RGB", render_mode=None):
        super().__init__()
        self.mode, self.render_mode, number = mode, render_mode, spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict(
            hand=spaces.Box(-1, 1, (2,)), seen=spaces.Sequence(number, stack=True), contacts=spaces.Box(0, 1, (3,))
        )

    def _draw(self):
        return {"hand": self.hand, "seen": np.zeros((self._steps, 1)), "contacts": np.ones(self._steps % 4)}

    def render(self):
        return Image.fromarray(super()._draw()).convert(self.mode, palette=Image.Palette.ADAPTIVE)


class LateSpace(Reach):
    """Its spaces are placeholders until the first reset."""

    def __init__(self, placeholder=(2,)):
        super().__init__()
        self.spaces = self.observation_space, self.action_space
        self.observation_space, self.action_space = spaces.Box(0, 255, placeholder, np.uint8), spaces.Discrete(2)

    def reset(self, **arguments):
        self.observation_space, self.action_space = self.spaces
        return super().reset(**arguments)

    def render(self):
        return np.zeros((48, 48, 3), np.uint8)


class GlobalRandom(Reach):
    def __init__(self):
        super().__init__()
        np.random.seed(0)
        random.seed(0)

    def reset(self, **arguments):
        super().reset(**arguments)
        self.hand, self.target = np.random.uniform(-1, 1, 2), np.array([random.uniform(-1, 1), 0])
        return self._draw(), {}


class Simulator(Reach):
    """Starts processes in each of the usual ways, needs them at every step, and never stops them."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.steps = Path(folder), 0
        self.children = [subprocess.Popen(["sleep", "300"], start_new_session=alone) for alone in (False, True)]
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,))
        fork.start()
        orphan = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True)
        self.pids = [child.pid for child in (*self.children, fork)] + [int(orphan)]

    def step(self, action):
        assert all(child.poll() is None for child in self.children), "the simulator has gone"
        self.steps += 1
        if self.steps == 100:
            (self.folder / "draft").write_text(json.dumps([*self.pids, os.getpid()]))
            (self.folder / "draft").rename(self.folder / "pids")
        if (self.folder / "hang").exists():
            time.sleep(300)
        if (self.folder / "crash").exists():
            os._exit(3)
        return super().step(action)


class OneClient(Reach):
    def __init__(self, port):
        super().__init__()
        Path(port).touch(exist_ok=False)


class Unending(Reach):
    """Never ends. It pays `pay` at each step, and its picture is new at each one if it `wanders`."""

    def __init__(self, pay=0.0, wanders=False):
        super().__init__(size=16)
        self.pay, self.wanders = pay, wanders

    def step(self, action):
        self._steps += 1
        frame = np.zeros(self.observation_space.shape, np.uint8)
        frame[0, 0, :2] = divmod(self._steps if self.wanders else self._steps % 7, 256)
        return frame, self.pay, False, False, {}


def limited():
    return gym.wrappers.TimeLimit(Unending(), 30)
