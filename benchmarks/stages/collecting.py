"""`collect` beside the same envs stepped bare, one process to a core."""

import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path

from latentpilot.control.resolve import resolve
from latentpilot.data import EnvPool, make_env, record
from latentpilot.data.cores import keep_freed_memory, usable_cores
from latentpilot.data.envs.player import Player
from latentpilot.data.explore import Explorer

from .timing import race

# Frames in a round.
ENVS = {"CarRacing-v3": 1000, "Pendulum-v1": 2000, "PongNoFrameskip-v4": 5000, "dm_control/cheetah-run-v0": 2000}
_bare = {}


def _start(recipe):
    keep_freed_memory()
    _bare["player"] = player = Player(make_env(recipe), recipe)
    _bare["explorer"] = Explorer(player.describe().actions, 0)


def _play(frames):
    """With the same repeats and the same savings in drawing, but nothing sent or stored."""
    player, explorer = _bare["player"], _bare["explorer"]
    player.reset(0, training=True)
    for _ in range(frames):
        if player.step(explorer.act(player.observe())).episode:
            player.reset(None, training=True)
            explorer.reset()


def _record(pool, frames):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        record(pool, Path(folder), frames)
        return time.perf_counter() - start


def collect(options):
    cores = usable_cores()
    for env, frames in ENVS.items():
        recipe = resolve(env).env
        with EnvPool(recipe) as pool, multiprocessing.get_context("spawn").Pool(cores, _start, (recipe,)) as bare:
            sides = partial(bare.map, _play, [frames // cores] * cores), partial(_record, pool, frames)
            yield race(f"`collect`, per frame of {env}", "bare envs", *sides, frames, min(3, options.rounds), [1])
