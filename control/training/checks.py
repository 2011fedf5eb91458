"""What is checked before an agent's training writes anything."""

import math
from pathlib import Path

import numpy as np

from ...ae.preprocess import Prepare, as_tensor
from ...data.dataset.reader import Dataset
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError
from ...data.schema import ACHIEVED
from ...data.system.budget import Budget
from ...data.system.resources import check_disk, check_memory
from ..config.settings import Algo, Settings, section_name
from ..learners.build import choose_algorithm, replay_settings
from ..replay.frames import compress
from ..replay.recordings import check_recording
from .refresh import NEW_FRAMES

# Beside each input: the step and the links. For goals, a small info too.
_ROW_BYTES, _INFO_BYTES = 80, 100
# Memory: the replay, and a checkpoint that is being read. Disk: a checkpoint, and its successor.
_COPIES = 2
# Encoders with their checkpoints, the logs and the pictures.
_SMALL_FILES = 20e6
# An episode's first frame may be plainer than the rest.
_BUSIER = 1.5


def check_training(pool: EnvPool, settings: Settings, demos: Dataset | None) -> Algo:
    """Refuse what cannot be trained."""
    algo, schema, env = choose_algorithm(settings, pool.actions, demos is not None), pool.schema, pool.recipe.id
    if settings.agent.her and not schema.goals:
        advice = f"Its inputs are {', '.join(schema.keys)}."
        if schema.rendered:
            advice = "Behind a rendered frame they must be asked for: --observe achieved_goal --observe desired_goal"
        raise LatentpilotError(
            f"--her needs achieved_goal and desired_goal, of one shape, among the inputs of {env}. {advice}"
        )
    if settings.agent.her and ACHIEVED in schema.sensors and not pool.computes_reward:
        raise LatentpilotError(f"--her needs {env} to have compute_reward(achieved_goal, desired_goal, info).")
    if demos is not None:
        check_recording(demos, schema, pool.actions, pool.recipe, with_rewards=not settings.agent.her)
        if len(demos) >= capacity(settings, algo) // 2 * pool.recipe.repeat:
            raise LatentpilotError(f"{demos} has too many transitions for the replay; raise its buffer_size.")
    return algo


def capacity(settings: Settings, algo: Algo) -> int:
    """The replay's rows. An on-policy algorithm needs only its rollout, and a refresh the agent's latest frames."""
    section = getattr(settings, section_name(algo))
    return section.buffer_size if replay_settings(settings, algo) else max(3 * section.rollout, 4 * NEW_FRAMES)


def check_room(
    pool: EnvPool, settings: Settings, algo: Algo, budget: Budget, folder: Path, seen_bytes: int, keeps_frames: bool
) -> None:
    """Refuse a replay that would outgrow the memory or the disk. A row holds `seen_bytes` of each moment."""
    recipe, agent = pool.recipe, settings.agent
    # An env that repeats actions draws fewer frames, so it may make as many decisions as another does steps.
    decisions = recipe.hz * budget.seconds if recipe.realtime and recipe.hz else budget.most_steps
    rows = math.ceil(min(capacity(settings, algo), budget.steps / recipe.repeat, decisions))
    row = seen_bytes * agent.history + 4 * sum(sensor.size for sensor in pool.schema.sensors.values()) + _ROW_BYTES
    size, what = _COPIES * rows * (row + _INFO_BYTES * agent.her), f"A replay of {rows:,} decisions"
    smaller = (
        f"Make it smaller with --set {section_name(algo)}.buffer_size=N." if replay_settings(settings, algo) else ""
    )
    check_memory(size, f"{what}, with its checkpoints,", smaller)
    if keeps_frames:
        size += min(rows * _frame_bytes(pool, settings), settings.run.frames_mb << 20)
        what, smaller = f"{what} and its frames", f"{smaller} Keep fewer frames with --set run.frames_mb=N."
    # What a resumed training has written is part of that.
    written = sum(path.stat().st_size for path in folder.glob("*") if path.is_file())
    check_disk(folder, size + _SMALL_FILES - written, f"{what}, with its checkpoints,", f"Free some space. {smaller}")


def _frame_bytes(pool: EnvPool, settings: Settings) -> float:
    """What one moment's frames take on disk. A real env is not moved to find out: noise stands in for its frames."""
    ae, cameras, shrunk = settings.ae, pool.schema.cameras, {}
    if pool.recipe.realtime:
        frames = {
            key: np.random.default_rng(0).uniform(0, 255, spec.shape).astype(spec.dtype)
            for key, spec in cameras.items()
        }
    else:
        pool.reset(0, 0, training=False)
        frames = pool.receive(0).view.observation
    for key, spec in cameras.items():
        prepare = Prepare(spec.viewed(ae.crops.get(key, ae.crop), ae.sizes.get(key, ae.size)))
        shrunk[key] = prepare.shrink(as_tensor(spec.channels_last(frames[key][None])))
    return _BUSIER * len(compress(shrunk)[0])
