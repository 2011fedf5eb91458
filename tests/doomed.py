"""The work that test_kills.py kills. Its commits are close together, so that many kills fall within one."""

from latentpilot import control
from latentpilot.data.dataset import writer

ENV = "latentpilot/Reach-v0"
COMMANDS = ["collect", "train-ae", "train-agent", "run"]
SECONDS = 0.2
SHARED = {
    "workers": 1,
    "ae.latent_dim": 8,
    "ae.checkpoint_seconds": SECONDS,
    "agent.checkpoint_seconds": SECONDS,
    "sac.hidden": [16],
    "sac.learning_starts": 20,
    "run.ae_steps": 80,
}


def work(command, folder, given):
    writer.SHARD_SECONDS, many = SECONDS, 10**6
    if command == "collect":
        control.collect(ENV, folder / "dataset", frames=many, append=True, settings=SHARED)
    elif command == "train-ae":
        control.train_ae(given / "frames", folder / "encoder.safetensors", steps=many, resume=True, settings=SHARED)
    elif command == "train-agent":
        control.train_agent(ENV, given / "e.safetensors", folder / "agent", steps=many, resume=True, settings=SHARED)
    else:
        control.run(ENV, folder, steps=many, resume=True, settings=SHARED | {"collect.frames": 1500})
