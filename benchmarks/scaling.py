"""How soon the commands answer, and how their time and memory grow with ten times the job."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from commands import COMMAND, latentpilot, peak
from PIL import Image

from latentpilot.control import load_agent
from latentpilot.data import Dataset

ENV = "latentpilot/Reach-v0", "--env-arg", "size=96"
FRAMES = 2000


def answer(*words):
    def once():
        start = time.perf_counter()
        subprocess.run([*COMMAND, *map(str, words)], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    return f"{np.median([once() for _ in range(5)]):.2f} s"


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    short = "--steps", 2000, "--set", "run.ae_steps=20", "--set", "sac.updates_per_step=0.05"
    run = latentpilot("run", *ENV, *short, "--out", folder / "run")
    print(f"--help: {answer('--help')}")
    for kind in ("dataset", "encoder", "agent"):
        print(f"info, {kind}: {answer('info', run[kind])}")
    agent, frames = load_agent(run["agent"]), Dataset(run["dataset"]).frames(slice(None))
    start = time.perf_counter()
    for frame in frames:
        agent.act(frame)
    print(f"Agent.act, 96x96 with keypoints: {1000 * (time.perf_counter() - start) / len(frames):.2f} ms", flush=True)

    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{index}.jpg")
    for scale in (1, 10):
        source, dataset, encoder = (folder / f"{part}-{scale}" for part in ("images", "dataset", "encoder"))
        for index in range(scale * FRAMES):
            (source / str(index // 200)).mkdir(parents=True, exist_ok=True)
            (source / str(index // 200) / f"{index}.jpg").hardlink_to(folder / f"{index % len(frames)}.jpg")
        print(f"import, {scale * FRAMES:,} frames: {peak('import', source, '--out', dataset)}")
        print(f"train-ae, {scale * 60} steps: {peak('train-ae', dataset, '--steps', scale * 60, '--out', encoder)}")
        print(f"inspect on them: {peak('inspect', encoder, dataset, '--out', folder / f'{scale}.html')}")
        print(
            f"evaluate, {scale * 50} episodes: {peak('evaluate', run['agent'], '--episodes', scale * 50)}", flush=True
        )
