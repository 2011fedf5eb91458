"""Peak memory of collecting and training on 96x96 RGB frames, over all processes, and a dataset's size on disk."""

import tempfile
from pathlib import Path

from commands import latentpilot, peak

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
