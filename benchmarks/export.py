"""The exported CarRacing agent: the time of a step on one core, and its score without torch against `evaluate`."""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from commands import FRESH_SEED, evaluate, latentpilot

from latentpilot import ae, control
from latentpilot.data import Dataset

LOOP = """
import importlib.util, json, sys
import gymnasium, numpy as np, onnxruntime

assert importlib.util.find_spec("torch") is None, "This Python has torch."
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, env, returns = onnxruntime.InferenceSession(sys.argv[1], options), gymnasium.make("CarRacing-v3"), []
repeat, draw = int(session.get_modelmeta().custom_metadata_map["action_repeat"]), env.unwrapped._render
for seed in map(int, sys.argv[3:]):
    env.unwrapped._render, steps = draw, 0
    memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
    (frame, _), total, over = env.reset(seed=seed), 0.0, False
    while not over:
        action, memory, drift = session.run(None, {"image": frame, "memory": memory})
        steps += 1
        if len(returns) >= int(sys.argv[2]):
            env.unwrapped._render = (lambda mode: frame) if steps % repeat else draw
        frame, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    returns.append(total)
print(json.dumps(returns))
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="The folder of a CarRacing run, such as runs/benchmarks/carracing-1.")
parser.add_argument("--python", help="A Python with onnxruntime and gymnasium[box2d] but no torch, to drive with.")
parser.add_argument("--tracks", type=int, default=20)
parser.add_argument("--plain", type=int, default=20, help="Later tracks skip drawing repeated steps, to save time.")
args = parser.parse_args()


def timed(name, step, frames):
    """The median call in each of ten passes. The best pass is the one that other programs disturbed least."""
    passes = []
    for _ in range(10):
        times = []
        for frame in frames:
            start = time.perf_counter()
            step(frame)
            times.append(time.perf_counter() - start)
        passes.append(1e3 * np.median(times))
    print(f"{name}: {np.median(passes):.3f} ms, and {min(passes):.3f} ms in the best pass", flush=True)


with tempfile.TemporaryDirectory() as name:
    folder, file = Path(shutil.copytree(args.run / "agent", Path(name, "agent"))), Path(name, "agent.onnx")
    dataset, encoder = Dataset(args.run / "dataset"), ae.load_encoder(folder / "encoder.safetensors")
    if encoder.drift is None:
        ae.save_encoders(folder / "encoder.safetensors", {"image": ae.calibrate_drift(encoder, dataset)})
    result = latentpilot("export", folder, "--out", file)
    print(
        f"export: actions within {result['max_action_error']:.1e} over {result['checked_steps']} steps; "
        f"{file.stat().st_size / 1e6:.1f} MB; {result['cpu']:.0f} s of CPU"
    )

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, agent = onnxruntime.InferenceSession(file, options), control.load_agent(folder)
    feed, frames = {"memory": np.zeros(session.get_inputs()[-1].shape, np.float32)}, dataset.frames(slice(200))

    def exported(frame):
        _, feed["memory"], _ = session.run(None, feed | {"image": frame})

    def decide(frame):
        # Without the reset, most calls would only repeat an action.
        agent.reset()
        agent.act(frame)

    timed("exported step, with drift", exported, frames)
    timed("Agent.act, deciding", decide, frames)
    timed("Agent.drift", agent.drift, frames)

    if args.python:
        seeds = map(str, range(FRESH_SEED, FRESH_SEED + args.tracks))
        output = subprocess.run(
            [args.python, "-I", "-c", LOOP, file, str(args.plain), *seeds], stdout=subprocess.PIPE, check=True
        )
        returns, scored = np.array(json.loads(output.stdout.splitlines()[-1])), evaluate(folder, args.tracks)
        gaps = np.abs(returns - scored["returns"])
        print(
            f"{args.tracks} tracks: {returns.mean():.1f} without torch, {scored['mean_return']:.1f} in evaluate "
            f"({returns.mean() / scored['mean_return'] - 1:+.2%}); {(gaps < 0.01).sum()} the same, "
            f"the largest gap {gaps.max():.1f}; drift above 1 in {scored['lost_share']:.2%} of decisions"
        )
