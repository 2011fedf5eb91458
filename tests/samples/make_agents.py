"""Writes small agents of several kinds, and what they do: python make_agents.py agents1. Run it on a release."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from latentpilot import control

TINY = {"ae.width": 2, "ae.latent_dim": 4, "ae.size": [16, 16], "run.ae_steps": 4, "workers": 2, "collect.frames": 42}
TINY |= {"agent.eval_episodes": 1, "agent.evaluations": 2, "run.drift_db": -100}
SMALL = {"hidden": [4], "batch_size": 8}
RUNS = {
    "demos": ("Reach", {"algo": "sac"}, {"sac": SMALL}),
    "wrapped": ("ReachDepth", {"algo": "td3"}, {"td3": SMALL | {"buffer_size": 90}}),
    "goals": ("ArmGoal", {"her": True}, {"sac": SMALL}),
    "dqn": ("ReachDiscrete", {"algo": "dqn"}, {"dqn": SMALL}),
    "recurrent": ("Reach", {"algo": "recurrent-ppo"}, {"ppo": SMALL | {"rollout": 32, "epochs": 1, "lstm_size": 4}}),
}

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    frames = control.collect("latentpilot/Reach-v0", folder / "frames", frames=42, settings={"workers": 1}).dataset
    for kind, (env, options, own) in RUNS.items():
        demos = frames if kind == "demos" else None
        control.run(f"latentpilot/{env}-v0", folder / kind, steps=240, demos=demos, settings=TINY | own, **options)
    imitation = {"imitation.hidden": [4]}
    control.imitate(frames, folder / "demos" / "encoder.safetensors", folder / "imitator", steps=20, settings=imitation)
    scores = {kind: control.evaluate(folder / kind, episodes=2).returns for kind in (*RUNS, "imitator")}
    np.savez(folder / "returns.npz", **scores)
    for pattern in ("*.png", "model.zip", "events.*"):
        for path in folder.rglob(pattern):
            path.unlink()
    shutil.rmtree(frames)
    shutil.make_archive(str(Path(__file__).with_name(sys.argv[1])), "xztar", folder)
