"""Learning from rendered Pendulum frames at 64×64, with the same repeat, batch and updates per decision."""

import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from latentpilot.ae import AeSettings, load_encoder, train_encoder
from latentpilot.ae.device import torch_threads
from latentpilot.control.agent.policy_input import PolicyInput
from latentpilot.control.config.resolve import resolve
from latentpilot.control.learners.build import build_learner
from latentpilot.control.replay.frames import FrameBuffer
from latentpilot.control.replay.replay import Replay
from latentpilot.control.training.collector import PoolCollector
from latentpilot.data import Dataset, EnvPool, record
from latentpilot.data.system.resources import usable_cores

from .learning import Timed, going_on
from .timing import race

ENV, WORKERS = "Pendulum-v1", 4
USUAL = {"sac.learning_starts": 256, "sac.buffer_size": 10_000, "ppo.rollout": 256}
WIDE = USUAL | {"sac.batch_size": 256, "sac.hidden": [256, 256]}


def _pixel_env(repeat):
    # Repeating inside the render draws only the frames that are used, as we do.
    env = gym.wrappers.MaxAndSkipObservation(gym.make(ENV, render_mode="rgb_array"), repeat)
    return gym.wrappers.ResizeObservation(gym.wrappers.AddRenderObservation(env), (64, 64))


def _at_one_thread(work):
    """As `train-agent` does where the workers need the other cores."""
    with torch_threads(max(1, usable_cores() - WORKERS)):
        work()


def steps(options):
    chosen = resolve(ENV, overrides=USUAL)
    peer_envs = VecFrameStack(SubprocVecEnv([partial(_pixel_env, chosen.env.repeat)] * WORKERS), 3)
    with EnvPool(chosen.env, WORKERS) as pool, tempfile.TemporaryDirectory() as folder:
        frames = Dataset(record(pool, Path(folder, "frames"), 200).dataset)
        settings = AeSettings(size=(64, 64), steps=5)
        encoder = load_encoder(train_encoder(frames, Path(folder, "e"), settings).encoder, device=options.device)

        def ours(algo, chosen, steps):
            """As in `run`, the frames are kept for a refresh."""
            inputs = PolicyInput(pool.schema, {"image": encoder}, pool.actions.space, chosen.agent.history)
            replay = Replay(10_000, WORKERS, pool.actions.axes, inputs)
            replay.frames = FrameBuffer(Path(tempfile.mkdtemp(dir=folder)), 1 << 30)
            learner = build_learner(chosen, algo, inputs.size, pool.actions, WORKERS, 0, options.device)
            trainer = Timed(PoolCollector(pool, 0), replay, learner, None).learn(256 * chosen.env.repeat)
            return partial(_at_one_thread, partial(trainer.learn, steps * chosen.env.repeat))

        for name, sized in (("128×128", chosen), ("256×256", resolve(ENV, overrides=WIDE))):
            sac = sized.sac
            peer = SAC(
                "CnnPolicy",
                peer_envs,
                buffer_size=2000,
                learning_starts=64,
                gradient_steps=WORKERS,
                batch_size=sac.batch_size,
                policy_kwargs={"net_arch": list(sac.hidden)},
                device=options.device,
            )
            sides = going_on(peer.learn(64), 4), ours("sac", sized, 200)
            yield race(
                f"SAC decision from pixels, {name}", "SB3 `CnnPolicy`", *sides, np.array([4, 200]), 3, [usable_cores()]
            )
        ppo = chosen.ppo
        peer = PPO(
            "CnnPolicy",
            peer_envs,
            n_steps=ppo.rollout // WORKERS,
            batch_size=ppo.batch_size,
            n_epochs=ppo.epochs,
            device=options.device,
        )
        sides = going_on(peer, 256), ours("ppo", chosen, 512)
        yield race("PPO decision from pixels", "SB3 `CnnPolicy`", *sides, np.array([256, 512]), 3, [usable_cores()])
    peer_envs.close()
