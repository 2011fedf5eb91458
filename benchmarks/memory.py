"""Peak memory of collecting and training on 96x96 RGB frames, over all processes, and a dataset's size on disk."""

import resource
import tempfile
from pathlib import Path

import numpy as np
import psutil
from commands import latentpilot, peak
from gymnasium import spaces

from latentpilot.ae.snapshot import save_snapshot
from latentpilot.control.replay.hindsight import GoalReplay, Hindsight

ENV = ["latentpilot.data.envs.examples:Reach", "--env-arg", "size=96"]


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for frames in (20_000, 200_000):
        print(
            f"collect {frames:,}: {peak('collect', *ENV, '--frames', frames, '--out', folder / str(frames))}",
            flush=True,
        )
    # Enough steps to fill the frame cache, after which memory is flat.
    print(f"train-ae on 200,000: {peak('train-ae', folder / '200000', '--steps', 1700, '--out', folder / 'encoder')}")
    latentpilot("collect", "Pendulum-v1", "--frames", 10_000, "--out", folder / "pendulum")
    print(
        f"10,000 Pendulum frames: {sum(file.stat().st_size for file in (folder / 'pendulum').iterdir()) / 1e6:.0f} MB"
    )


def million_goals():
    """As for ImageGoal with --her: 32 latents, their change, an action, the gap and two goals."""
    width, envs, before = 2 * 32 + 2 + 3 * 32, 1000, psutil.Process().memory_info().rss
    hindsight = Hindsight(32, None, keeps_infos=False, gap=True)
    replay = GoalReplay(10**6, spaces.Box(-1, 1, (width,)), spaces.Box(-1, 1, (2,)), "cpu", envs, 0.9, hindsight)
    rows = np.ones((envs, width), np.float32)
    for step in range(1100):
        replay.add(rows, rows, rows[:, :2], rows[:, 0], np.full(envs, step % 20 == 19), [{}] * envs)
    with tempfile.TemporaryDirectory() as name:
        save_snapshot(Path(name, "checkpoint"), replay.state())
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


print(f"A million transitions with pictured goals, at the peak of a checkpoint: {million_goals():.0f} MB")
