import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from latentpilot import control
from latentpilot.ae import load_encoders
from latentpilot.ae.snapshot import load_snapshot
from latentpilot.control import HerReplay, VecEncode
from latentpilot.control.replay.replay import Replay
from latentpilot.data import FlatKeys, LatentpilotError
from latentpilot.data.envs.examples.arm import ArmGoal
from latentpilot.data.envs.examples.goals import ImageGoal
from latentpilot.data.envs.goal_reward import GoalReward, pack_info, unpack_info

pytestmark = pytest.mark.usefixtures("one_thread")
PICTURED, ARM = "latentpilot/ImageGoal-v0", "latentpilot/ArmGoal-v0"


@pytest.fixture(scope="module")
def pictured_run(tmp_path_factory):
    quick = {"env.args.size": 32, "ae.latent_dim": 8, "run.ae_steps": 300, "td3.hidden": [64, 64], "workers": 2}
    folder = tmp_path_factory.mktemp("pictured")
    return control.run(PICTURED, folder, her=True, algo="ddpg", steps=4500, episodes=20, settings=quick, device="cpu")


@pytest.fixture(scope="module")
def arm_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    control.collect(ARM, folder / "frames", frames=100, settings={"workers": 1})
    return control.train_ae(folder / "frames", folder / "e.safetensors", steps=5, settings={"ae.latent_dim": 4}).encoder


def test_pictured_goals_are_reached_with_no_threshold_set(pictured_run):
    # Random play succeeds in under 3% of episodes.
    assert pictured_run.success_rate >= 0.85
    assert "rollout/success_rate" in (pictured_run.agent / "progress.csv").read_text()
    first, *others = (encoder.state_dict() for encoder in load_encoders(pictured_run.encoder).values())
    for other in others:
        torch.testing.assert_close(first, other, rtol=0, atol=0)
    observations = load_snapshot(pictured_run.agent / "checkpoint.safetensors")["replay"]["tables"]["inputs"]
    assert observations.shape[1] == 2 * 8 + 2 + 3 * 8


@pytest.mark.parametrize("buffer", [HerReplayBuffer, HerReplay])
def test_in_a_script_real_and_relabelled_pictured_rewards_are_one_function(pictured_run, buffer):
    venv = VecEncode(make_vec_env(lambda: ImageGoal(32), 2, seed=0), pictured_run.encoder)
    model = DDPG("MultiInputPolicy", venv, replay_buffer_class=buffer, buffer_size=1000, learning_starts=99).learn(100)
    batch = model.replay_buffer.sample(200)
    reached, wanted = (batch.next_observations[key].numpy() for key in ("achieved_goal", "desired_goal"))
    (expected,) = venv.env_method("compute_reward", reached, wanted, [{}] * 200, indices=[0])
    np.testing.assert_allclose(batch.rewards.ravel(), expected, atol=1e-6)
    named = {"info": {}, "desired_goal": wanted, "achieved_goal": reached}
    np.testing.assert_array_equal(venv.env_method("compute_reward", **named, indices=[0])[0], expected)
    assert expected.max() == pytest.approx(0, abs=1e-4) and expected.min() < -0.7


def test_in_a_script_nested_goals_need_no_warm_up_and_keep_their_info(arm_encoder):
    venv = VecEncode(make_vec_env(lambda: FlatKeys(ArmGoal(penalty=1)), 2, seed=0), arm_encoder)
    model = SAC(
        "MultiInputPolicy", venv, replay_buffer_class=HerReplay, buffer_size=500, learning_starts=0, batch_size=8
    )
    batch = model.learn(20).replay_buffer.sample(100)
    missed = (batch.next_observations["achieved_goal"] - batch.next_observations["desired_goal"]).norm(dim=1) >= 0.12
    torch.testing.assert_close(batch.rewards.ravel(), -missed.float() - batch.actions.square().mean(1))


def test_compute_reward_takes_its_goals_by_name_in_any_order(arm_encoder):
    class Lopsided(ArmGoal):
        def compute_reward(self, achieved, desired, info):
            return (achieved - 2 * desired).sum(-1)

    venv = VecEncode(make_vec_env(lambda: FlatKeys(Lopsided()), 1), arm_encoder)
    goals = {"desired_goal": np.float32([[0.25, 0]]), "info": [{}], "achieved_goal": np.float32([[0.75, 0]])}
    assert venv.env_method("compute_reward", **goals)[0] == [0.25]


@pytest.mark.parametrize("nested", [True, False])
def test_rewards_agree_under_action_repeat_and_a_penalty_from_info(tmp_path, arm_encoder, nested, monkeypatch):
    chosen = {"env.repeat": 3, "env.args": {"penalty": 1, "nested": nested}, "workers": 2, "agent.evaluations": 1}
    chosen |= {"sac.reward_scale": 1, "sac.hidden": [8], "sac.batch_size": 500, "sac.updates_per_step": 0.1}
    batches, sample = [], Replay.sample
    monkeypatch.setattr(Replay, "sample", lambda *arguments: batches.append(sample(*arguments)) or batches[-1])
    control.train_agent(ARM, arm_encoder, tmp_path, her=True, steps=600, settings=chosen | {"agent.eval_episodes": 1})
    both, actions, rewards, _ = (part[0].numpy() for part in batches[-1])
    after, restore = both[500:], control.load_agent(tmp_path).policy_input.numbers["achieved_goal"].restore
    missed = np.linalg.norm(restore(after[:, -4:-2]) - restore(after[:, -2:]), axis=1) >= 0.12
    np.testing.assert_allclose(rewards.ravel(), -1.0 * missed - np.square(actions).mean(1), atol=1e-5)
    assert 0.1 < missed.mean() < 0.95


@pytest.mark.parametrize(
    "compute",
    [
        lambda a, d, info: -np.linalg.norm(a - d, axis=-1),
        lambda a, d, info: -np.linalg.norm(a - d),
        lambda a, d, info: -np.linalg.norm(a - d, axis=1),
        lambda a, d, info: -np.hypot(a[0] - d[0], a[1] - d[1]),
        lambda a, d, info: -np.linalg.norm(a - d, axis=-1) * info["one"],
    ],
    ids=["either", "one scalar", "batches only", "indexes axes", "reads one info"],
)
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_any_way_of_writing_compute_reward_gives_the_same(compute, rows):
    achieved, desired = np.random.default_rng(0).random((2, rows, 2))
    rewards = GoalReward(compute, spaces.Box(0, 1, (2,)))(achieved, desired, [{"one": 1}] * rows)
    np.testing.assert_allclose(rewards, -np.linalg.norm(achieved - desired, axis=1), rtol=1e-5)


def test_an_info_keeps_its_numbers_and_drops_its_pictures():
    info = {
        "force": np.float32(2),
        "contact": {"at": np.eye(2), "name": "cup"},
        "frame": np.zeros((64, 64)),
        "env": gym,
    }
    packed = pack_info(info)
    np.testing.assert_equal(unpack_info(packed), info | {"frame": None, "env": None})
    assert len(packed) < 120


def test_doctor_finds_a_compute_reward_that_disagrees_with_step(user_env):
    assert [fault.kind for fault in control.doctor(user_env("TwoRewards")).faults] == ["goal"]
    assert control.doctor(ARM).faults == []


def test_her_without_goals_is_refused_before_any_work(tmp_path, reach):
    with pytest.raises(LatentpilotError, match="--her needs achieved_goal and desired_goal"):
        control.run(reach, tmp_path / "run", her=True, settings={"workers": 1})
    assert not (tmp_path / "run").exists()
