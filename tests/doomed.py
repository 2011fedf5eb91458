"""The work that test_kills.py kills. Its commits are close together, so that many kills fall within one."""

from latentpilot import control
from latentpilot.control.training import refresh
from latentpilot.control.training.collector import PoolCollector
from latentpilot.data.dataset import shard_writer as writer

ENV = "latentpilot/Reach-v0"
COMMANDS = ["collect", "train-ae", "train-agent", "run", "refresh"]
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


OFTEN = {"run.drift_db": "always", "run.rounds": 999, "run.ae_steps": 20, "collect.frames": 100, "checks": False}
OFTEN |= {"agent.evaluations": 200, "agent.eval_episodes": 1, "sac.updates_per_step": 0.1}


def mark_refreshes(marker):
    """`marker` exists from a refresh's first look at the frames until the checkpoint after it. All are adopted."""
    renew, train, resume = refresh.Refresher._renew, refresh.refresh, PoolCollector.use_encoder
    refresh.Refresher._renew = lambda *arguments: marker.touch() or renew(*arguments)
    refresh.refresh = lambda *arguments: (train(*arguments)[0], 1.0)
    PoolCollector.use_encoder = lambda *arguments: marker.unlink(missing_ok=True) or resume(*arguments)


def work(command, folder, given, many=10**6):
    writer.SHARD_SECONDS = SECONDS
    if command == "collect":
        control.collect(ENV, folder / "dataset", frames=many, append=True, settings=SHARED)
    elif command == "train-ae":
        control.train_ae(given / "frames", folder / "encoder.safetensors", steps=many, resume=True, settings=SHARED)
    elif command == "train-agent":
        control.train_agent(ENV, given / "e.safetensors", folder / "agent", steps=many, resume=True, settings=SHARED)
    elif command == "refresh":
        mark_refreshes(folder.with_suffix(".refreshing"))
        control.run(ENV, folder, steps=min(many, 20_000), resume=True, settings=SHARED | OFTEN)
    else:
        control.run(ENV, folder, steps=many, resume=True, settings=SHARED | {"collect.frames": 1500})
