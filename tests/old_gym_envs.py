"""Envs as people wrote them for the old gym."""

import gym
import numpy as np

# It left gym with 0.22.
GoalEnv = getattr(gym, "GoalEnv", gym.Env)


class Slide21(GoalEnv):
    """The API of gym 0.21: seed(), a bare reset, four values from step, and render(mode)."""

    metadata = {"render.modes": ["human", "rgb_array"], "video.frames_per_second": 12}  # noqa: RUF012

    def __init__(self, **options):
        assert set(options) <= {"speed"}
        self.speed, self.renders = options.get("speed", 0.1), 0
        place = gym.spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = gym.spaces.Dict({"observation": place, "achieved_goal": place, "desired_goal": place})
        self.action_space = gym.spaces.Discrete(3)
        self.seed()

    def seed(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.place, self.goal = self.rng.uniform(-1, 1, (2, 1)).astype(np.float32)
        self.steps = 0
        return self.observe()

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)

    def step(self, action):
        self.place = np.clip(self.place + self.speed * (action - 1), -1, 1).astype(np.float32)
        self.steps += 1
        over = self.steps >= 10
        reward = self.compute_reward(self.place, self.goal, {})
        return self.observe(), reward, over, {"TimeLimit.truncated": True} if over else {}

    def render(self, mode="human"):
        assert mode == "rgb_array"
        self.renders += 1
        image = np.full((32, 32, 3), 30, np.uint8)
        image[:, int(15.5 * (self.place[0] + 1))] = 255
        return image


class Slide26(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None, speed=0.1):
        self.render_mode, self.speed, self.game = render_mode, speed, Slide21()
        self.observation_space, self.action_space = self.game.observation_space, self.game.action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.game.seed(seed)
        self.game.speed = self.speed
        return self.game.reset(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.game.compute_reward(achieved_goal, desired_goal, info)

    def step(self, action):
        observation, reward, over, _ = self.game.step(action)
        return observation, reward, False, over, {}

    def render(self):
        return self.game.render(self.render_mode)


class Pair21(Slide21):
    """Its observation looks like the (observation, info) of the newer API."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Tuple([gym.spaces.Discrete(11), self.observation_space])

    def observe(self):
        return self.steps, super().observe()


if __name__ == "old_gym_envs":
    for name in ("Slide21", "Slide26"):
        gym.register(f"{name}-v0", entry_point=f"old_gym_envs:{name}", max_episode_steps=7, kwargs={"speed": 0.05})
