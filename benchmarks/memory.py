"""Peak memory of collecting and training on 96x96 RGB frames, over all processes, and a dataset's size on disk."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from commands import latentpilot, peak

from latentpilot.ae import load_encoder
from latentpilot.ae.snapshot import save_snapshot
from latentpilot.control.agent.policy_input import PolicyInput
from latentpilot.control.config.settings import RunSettings
from latentpilot.control.replay.frames import FrameBuffer
from latentpilot.control.replay.replay import Replay, Step
from latentpilot.data import Dataset
from latentpilot.data.system.resources import usable_cores

ENV = ["latentpilot.data.envs.examples:Reach", "--env-arg", "size=96"]


def million():
    """The replay of a `run` with the default latent, and its frames: a thousand of Reach's, over and over."""
    before, envs, encoder = psutil.Process().memory_info().rss, 200, load_encoder(folder / "encoder")
    dataset, nothing = Dataset(folder / "20000"), np.zeros(envs)
    inputs = PolicyInput(dataset.schema, {"image": encoder}, dataset.actions.space, 2)
    replay, frames = Replay(10**6, envs, 2, inputs), dataset.frames(range(1000)).reshape(-1, envs, 96, 96, 3)
    replay.frames = FrameBuffer(folder / "agent", RunSettings().frames_mb << 20)
    (folder / "agent").mkdir()
    replay.begin({"image": frames[0]})
    for step in range(10**6 // envs):
        replay.add(Step({"image": frames[step % len(frames)]}, np.zeros((envs, 2)), nothing, nothing, nothing, nothing))
    save_snapshot(
        folder / "agent" / "checkpoint", {"replay": replay.state_dict(), "frames": replay.frames.state_dict()}
    )
    start = time.perf_counter()
    replay.reencode(inputs, 20_000, usable_cores())
    memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6
    disk = sum(path.stat().st_size for path in (folder / "agent").iterdir()) / 1e6
    seconds = time.perf_counter() - start
    print(f"{len(replay):,} transitions: {memory:.0f} MB, {disk:.0f} MB of disk, and {seconds:.0f} s to encode again")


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
    million()
