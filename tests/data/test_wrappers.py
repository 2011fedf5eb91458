import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from latentpilot.data import LatentpilotError, Recipe, make_env
from latentpilot.data.envs.drawing import render
from latentpilot.data.envs.wrappers import wrap


@pytest.mark.parametrize(("game", "repeat"), [("Pong", 4), ("Freeway", 4), ("Pong", 1)])
def test_atari_frames_are_those_of_sb3(game, repeat):
    name = f"{game}NoFrameskip-v4"
    ours = make_env(Recipe(name, repeat=repeat, noops=30, atari=True, stack=4))
    theirs = VecFrameStack(DummyVecEnv([lambda: AtariWrapper(gym.make(name), frame_skip=repeat)]), 4)
    theirs.seed(5)
    observation, expected = ours.reset(seed=5)[0], theirs.reset()
    for action in np.random.default_rng(0).integers(3, size=60):
        assert observation in ours.observation_space
        np.testing.assert_array_equal(observation[..., 0].transpose(1, 2, 0), expected[0])
        expected = theirs.step([action])[0]
        for _ in range(repeat):
            observation = ours.step(action)[0]


def test_a_lost_life_ends_nothing_and_rewards_are_the_games_own():
    env = make_env(Recipe("SpaceInvadersNoFrameskip-v4", repeat=4, atari=True))
    lives, rewards, info = env.reset(seed=0)[1]["lives"], [], {}
    while info.get("lives", lives) == lives:
        _, reward, terminated, _, info = env.step(1)
        rewards.append(reward)
    assert not terminated and max(rewards) > 1


def test_noops_vary_the_start_and_follow_the_seed():
    env = make_env(Recipe("PongNoFrameskip-v4", noops=3))
    first = [env.reset(seed=1)[1]["episode_frame_number"]] + [env.reset()[1]["episode_frame_number"] for _ in range(15)]
    again = [env.reset(seed=1)[1]["episode_frame_number"]] + [env.reset()[1]["episode_frame_number"] for _ in range(15)]
    assert first == again and set(first) == {1, 2, 3}


class Counter(gym.Env):
    """Every part shows the step's number, in arrays that it reuses."""

    action_space = spaces.Discrete(2)

    def __init__(self):
        image = spaces.Box(1, 99, (2, 24, 20), np.float32)
        arm = spaces.Tuple([image, spaces.Box(0, 99, (3,))])
        self.observation_space = spaces.Dict({"arm": arm, "desired_goal": image})
        self._image = np.zeros(image.shape, np.float32)

    def reset(self, *, seed=None, options=None):
        self._count = 0
        return self.step(0)[0], {}

    def step(self, action):
        self._count += 1
        self._image[:] = self._count
        observation = {"arm": (self._image, np.full(3, self._count, np.float32)), "desired_goal": self._image}
        return observation, 0.0, self._count == 6, False, {}


def test_a_stack_holds_the_frames_of_decisions_and_leaves_goals_and_sensors():
    env = wrap(Counter(), Recipe("Counter", repeat=2, stack=3))
    seen = [env.reset()[0], *(env.step(0)[0] for _ in range(5)), env.reset()[0]]
    assert all(observation in env.observation_space for observation in seen)
    stacks = [observation["arm"][0][:, 0, 0, 0].tolist() for observation in seen]
    assert stacks == [[0, 0, 1], [0, 0, 1], [0, 1, 3], [0, 1, 3], [1, 3, 5], [3, 5, 6], [0, 0, 1]]
    parts = *seen[0]["arm"], seen[0]["desired_goal"]
    assert [part.shape for part in parts] == [(3, 24, 20, 2), (3,), (2, 24, 20)]


@pytest.mark.parametrize("setting", [{"noops": 5}, {"atari": True}, {"stack": 2}])
def test_a_setting_that_does_not_suit_the_env_is_refused(setting):
    with pytest.raises(LatentpilotError, match=f"env.{next(iter(setting))}.*Pendulum"):
        make_env(Recipe("Pendulum-v1", **setting))


@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "CartPole-v1", "LunarLander-v3", "Acrobot-v1", "Taxi-v4", "Blackjack-v1"]
)
def test_quick_rendering_gives_the_same_pixels(name):
    # Two envs, as drawing can change one: LunarLander's exhaust fades with every picture.
    with make_env(Recipe(name)) as env, make_env(Recipe(name)) as twin:
        env.reset(seed=0)
        twin.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(6):
            quick = render(env)
            np.testing.assert_array_equal(quick, twin.render())
            env.step(action := env.action_space.sample())
            twin.step(action)
        assert len(np.unique(quick)) > 2
