"""`collect` beside the same envs stepped bare, one process to a core."""

import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path

from latentpilot.control.config.resolve import resolve
from latentpilot.data import EnvPool, make_env, record
from latentpilot.data.envs.explore import Explorer
from latentpilot.data.envs.player import Player
from latentpilot.data.system.resources import exploring_workers, keep_freed_memory, usable_cores

from .timing import race

# Frames in a round.
ENVS = {"CarRacing-v3": 400, "Pendulum-v1": 2000, "PongNoFrameskip-v4": 5000, "dm_control/cheetah-run-v0": 1000}
_bare = {}


def _start(recipe):
    keep_freed_memory()
    _bare["repeat"] = recipe.repeat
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


def _step(frames):
    """The env's own `step` and `render`, and nothing else."""
    player = _bare["player"]
    env, explorer, (schema, actions, *_) = player.env, _bare["explorer"], player.describe()
    env.reset(seed=0)
    for _ in range(frames):
        action = actions.to_env(explorer.act({}))
        if any(any(env.step(action)[2:4]) for _ in range(_bare["repeat"])):
            env.reset()
        if schema.rendered:
            env.render()


def _record(pool, frames):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        record(pool, Path(folder), frames)
        return time.perf_counter() - start


def collect(options):
    cores = usable_cores()
    for env, frames in ENVS.items():
        recipe = resolve(env).env
        with (
            EnvPool(recipe, exploring_workers()) as pool,
            multiprocessing.get_context("spawn").Pool(cores, _start, (recipe,)) as bare,
        ):
            for peer, work in (("bare envs", _step), ("the same, drawn as we draw", _play)):
                sides = partial(bare.map, work, [frames // cores] * cores), partial(_record, pool, frames)
                yield race(f"`collect`, per frame of {env}", peer, *sides, frames, min(3, options.rounds), [1])
