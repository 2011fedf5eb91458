"""MuJoCo's Reacher, with the goal given as a picture. It needs the mujoco extra."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ...errors import import_extra

_NEAR = 0.03


class ReacherPicture(gym.Env[Any, Any]):
    """Put the fingertip within 3 cm of where a picture shows it. The physics and the 50 steps are Reacher-v5's.

    The target is hidden. The camera looks straight down, and draws no shadows, reflections or multisampling.
    """

    def __init__(self, size: int = 64) -> None:
        self._mujoco = mujoco = import_extra("mujoco", "mujoco", "ReacherPicture")
        self._env = gym.make("Reacher-v5")
        self._reacher: Any = self._env.unwrapped
        model = self._reacher.model
        model.geom("target").rgba[3] = model.vis.quality.offsamples = 0
        self._renderer = mujoco.Renderer(model, size, size)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._renderer.scene.flags[flag] = False
        self._camera = mujoco.MjvCamera()
        self._camera.distance, self._camera.elevation = 0.6, -90
        picture = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.observation_space = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), picture))
        self.action_space = self._env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._env.reset(seed=seed)
        start, speeds = self._reacher.data.qpos.copy(), self._reacher.data.qvel.copy()
        pose = self.np_random.uniform([-np.pi, -2.7], [np.pi, 2.7])
        self._reacher.set_state(np.concatenate([pose, start[2:]]), speeds)
        self._goal_picture, self.goal = self._picture(), self.fingertip
        self._reacher.set_state(start, speeds)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        _, _, terminated, truncated, _ = self._env.step(action)
        # A step leaves the bodies' positions one substep behind.
        self._mujoco.mj_kinematics(self._reacher.model, self._reacher.data)
        success = bool(np.linalg.norm(self.fingertip - self.goal) < _NEAR)
        return self._observe(), success - 1.0, terminated, truncated, {"is_success": success}

    @property
    def fingertip(self) -> NDArray[Any]:
        return self._reacher.data.body("fingertip").xpos[:2].copy()

    def _picture(self) -> NDArray[np.uint8]:
        self._renderer.update_scene(self._reacher.data, self._camera)
        return self._renderer.render()

    def _observe(self) -> dict[str, NDArray[np.uint8]]:
        now = self._picture()
        return {"observation": now, "achieved_goal": now.copy(), "desired_goal": self._goal_picture.copy()}

    def close(self) -> None:
        self._renderer.close()
        self._env.close()
