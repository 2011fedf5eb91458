import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from latentpilot import control
from latentpilot.ae import load_encoder, module_encoder
from latentpilot.control import VecEncode
from latentpilot.control.replay.recordings import prefill
from latentpilot.control.replay.replay import Replay, Source
from latentpilot.control.training.imitation import repeats_itself
from latentpilot.data import Dataset, LatentpilotError, Recipe, import_frames
from latentpilot.data.envs.actions import map_actions
from latentpilot.data.envs.examples import Reach

pytestmark = pytest.mark.usefixtures("one_thread")
SPARSE = "latentpilot/ReachSparse-v0"
ACTIONS = map_actions(Reach().action_space, Recipe(""))


def drive(folder, episodes):
    """A recording as users bring one: npz files, with no frame after the last action."""
    folder.mkdir()
    env, rng = Reach(sparse=True), np.random.default_rng(0)
    for episode in range(episodes):
        frame, rows = env.reset(seed=500 + episode)[0], []
        for _ in range(20):
            action = np.clip((env.target - env.hand) / 0.3 + rng.normal(0, 0.2, 2), -1, 1)
            following, reward, *_ = env.step(action)
            rows.append((frame, action, reward))
            frame = following
        np.savez(
            folder / f"{episode}.npz", **dict(zip(("obs", "action", "reward"), zip(*rows, strict=True), strict=True))
        )
    return folder


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return drive(tmp_path_factory.mktemp("demos") / "npz", 60)


def test_a_recording_alone_becomes_an_agent_that_drives(tmp_path, reach_run, recording):
    made = control.imitate(recording, reach_run.encoder, tmp_path, steps=600, settings={"imitation.noise": 0.05})
    assert all(ours < 0.8 * constant for ours, constant in zip(made.action_error, made.constant_error, strict=True))
    with pytest.raises(LatentpilotError, match="--env"):
        control.evaluate(tmp_path)
    assert control.evaluate(tmp_path, env=SPARSE, episodes=20, settings={"workers": 1}).success_rate >= 0.7


def test_demos_teach_a_sparse_task_in_few_steps(tmp_path, reach_run, recording):
    settings = {"workers": 2, "sac.hidden": [64, 64], "sac.gamma": 0.9, "agent.evaluations": 1}
    trained = control.train_agent(SPARSE, reach_run.encoder, tmp_path, demos=recording, steps=1500, settings=settings)
    # Random play scores 0.3, and the recorded driver about 15.
    assert trained.best_return > 7


@pytest.mark.parametrize("repeat", [1, 3])
def test_the_replay_holds_what_the_agent_would_have_seen(tmp_path, reach_run, repeat):
    dataset = Dataset(import_frames(drive(tmp_path / "npz", 3), tmp_path / "frames").dataset)
    frames, actions, rewards = dataset.frames(slice(None)), dataset.column("action"), dataset.column("reward")

    class Playback(gym.Env):
        observation_space, action_space, row = Reach().observation_space, ACTIONS.space, -1

        def reset(self, *, seed=None, options=None):
            self.row += 1
            return frames[self.row], {}

        def step(self, action):
            start, self.row = self.row, min(self.row + repeat, self.row // 20 * 20 + 19, len(frames) - 1)
            over = self.row % 20 == 19 and self.row < len(frames) - 1
            return frames[self.row], rewards[start : self.row].sum(), False, over, {}

    env = Playback()
    venv, expected = VecEncode(DummyVecEnv([lambda: env]), load_encoder(reach_run.encoder), history=3), []
    before = venv.reset()[0]
    while env.row < len(frames) - 1:
        action = actions[env.row]
        (after,), (reward,), _, (info,) = venv.step(action[None])
        expected.append(np.r_[before, action, reward, info.get("terminal_observation", after)])
        before = after

    replay = Replay(1000, 4, 2, venv.policy_input, reward_scale=1, seed=0)
    prefill(replay, dataset, ACTIONS, Recipe("", repeat=repeat), Source.DEMONSTRATION)
    assert len(replay) == replay.demos == len(expected)
    both, actions, rewards, discounts = (part[0] for part in replay.sample(1, 2000, 0.9))
    rows = torch.cat([both[:2000], actions, rewards, both[2000:]], 1)
    distances = torch.cdist(rows.double(), torch.tensor(np.array(expected)).double())
    assert distances.amin(0).max() < 0.01 and distances.amin(1).max() < 0.01
    assert discounts.all()


def test_recorded_pedals_map_back_to_one_axis():
    space = spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))
    actions = map_actions(space, Recipe("test", action_matrix=((1, 0), (0, 1), (0, -0.5))))
    choices = np.r_[np.random.default_rng(0).uniform(-1, 1, (50, 2)), [[1, 1], [-1, -1], [0, 0]]]
    np.testing.assert_allclose(actions.from_env(np.array([actions.to_env(row) for row in choices])), choices, atol=1e-3)


def test_a_driver_who_holds_the_wheel_is_told_from_one_who_flicks_it():
    flicks = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
    assert not repeats_itself(flicks)
    assert repeats_itself(np.stack([flicks[:, 0], flicks[:20, 1].repeat(10)], 1))


def test_several_recordings_add_up_and_an_outside_encoders_features_are_standardised(tmp_path, recording):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 16, 16), torch.nn.Flatten())
    network[0].bias.data += 1000
    encoder = module_encoder(network, Reach().reset(seed=0)[0])
    parts = [drive(tmp_path / name, 1) for name in "ab"]
    with pytest.raises(LatentpilotError, match="Only 11 frames"):
        control.imitate(parts[0], encoder, tmp_path / "agent", steps=5, settings={"env.repeat": 2})
    control.imitate(parts, encoder, tmp_path / "agent", steps=5, settings={"env.repeat": 2})
    latents = (
        control.load_agent(tmp_path / "agent").policy_input.encoders["image"].encode(np.load(parts[0] / "0.npz")["obs"])
    )
    assert np.abs(latents.mean(0)).max() < 0.1 and 0.5 < latents.std() < 1.5
