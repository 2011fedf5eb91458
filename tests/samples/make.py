"""Writes a sample of today's formats: python make.py format2. A sample that is committed is never written again."""

import sys
from pathlib import Path

import numpy as np

from latentpilot import control
from latentpilot.ae import load_encoder
from latentpilot.data import Dataset

folder = Path(__file__).parent / sys.argv[1]
tiny = {"env.args.size": 16, "ae.width": 4, "ae.latent_dim": 8, "run.ae_steps": 100, "sac.hidden": [8], "workers": 1}
tiny |= {"collect.frames": 42, "sac.buffer_size": 1000, "sac.batch_size": 8}
run = control.run("latentpilot/Reach-v0", folder, steps=240, settings=tiny)
dataset, agent = Dataset(run.dataset), control.load_agent(run.agent)
frames = dataset.frames(slice(None))
latents = load_encoder(run.encoder).encode(frames)
np.savez_compressed(
    folder / "expected.npz",
    frames=frames,
    episode=dataset.episode,
    reward=dataset.column("reward"),
    latents=latents,
    images=load_encoder(run.encoder).decode(latents),
    actions=[agent.act(frame) for frame in frames],
)
for pattern in ("*.png", "model.zip", "events.*"):
    for path in folder.rglob(pattern):
        path.unlink()
