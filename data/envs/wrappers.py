"""The wrappers that a recipe can ask for. None of them skips steps: repeating an action is the player's job."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..errors import LatentpilotError, import_extra
from ..schema import GOALS
from ..spec import FrameSpec, infer_spec
from .recipe import Recipe

Env = gym.Env[Any, Any]
Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

_ATARI_SIDE = 84


def wrap(env: Env, recipe: Recipe) -> Env:
    if recipe.noops:
        env = NoopStart(env, recipe)
    if recipe.atari:
        env = AtariFrames(env, recipe)
    if recipe.stack > 1 and not recipe.realtime:
        # Some envs know their spaces only after a reset.
        env.reset()
    return FrameStack(env, recipe) if recipe.stack > 1 else env


class NoopStart(gym.Wrapper[Any, Any, Any, Any]):
    """Opens each episode with 1 to `recipe.noops` steps of action 0, so that a deterministic game varies."""

    def __init__(self, env: Env, recipe: Recipe) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Discrete) or 0 not in env.action_space:
            raise LatentpilotError(
                f"env.noops takes action 0 for doing nothing, but {recipe.id} takes {env.action_space}. Leave it at 0."
            )
        self._most = recipe.noops

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        opening = self.env.reset(seed=seed, options=options)
        return _play(self.env, [0] * int(self.np_random.integers(1, self._most + 1)), opening, options)


def _play(env: Env, actions: list[int], opening: Reset, options: dict[str, Any] | None) -> Reset:
    """Take steps as a part of a reset. An episode that ends in them is followed by another."""
    for action in actions:
        observation, _, terminated, truncated, info = env.step(action)
        opening = env.reset(options=options) if terminated or truncated else (observation, info)
    return opening


class AtariFrames(gym.Wrapper[Any, Any, Any, Any]):
    """The frames of SB3's AtariWrapper: the brighter of two screens, grey, at 84x84, after pressing FIRE to start.

    The frame is renewed every `recipe.repeat` steps. Rewards and ends stay the game's own.
    """

    def __init__(self, env: Env, recipe: Recipe) -> None:
        super().__init__(env)
        meanings = getattr(env.unwrapped, "get_action_meanings", None)
        if meanings is None or (env.observation_space.shape or ())[2:] != (3,):
            raise LatentpilotError(
                f"env.atari is for the RGB screen of an Atari game, which {recipe.id} does not give."
            )
        self._cv2: Any = import_extra("cv2", "atari", "env.atari")
        self._repeat = recipe.repeat
        self._start = [1] * recipe.repeat + [2] * recipe.repeat if "FIRE" in meanings() else []
        self.observation_space = spaces.Box(0, 255, (_ATARI_SIDE, _ATARI_SIDE, 1), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        screen, info = self.env.reset(seed=seed, options=options)
        self._screen = screen
        for action in self._start:
            self._screen = screen
            screen, info = _play(self.env, [action], (screen, info), options)
        self._frame, self._screen, self._steps = self._warp(screen), screen, 0
        return self._frame, info

    def step(self, action: Any) -> Step:
        screen, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps % self._repeat == 0 or terminated or truncated:
            self._frame = self._warp(screen)
        self._screen = screen
        return self._frame, reward, terminated, truncated, info

    def _warp(self, screen: NDArray[np.uint8]) -> NDArray[np.uint8]:
        # Some games draw each sprite on every other screen only. Without a skip, AtariWrapper does not pool either.
        pooled = np.maximum(screen, self._screen) if self._repeat > 1 else screen
        grey = self._cv2.cvtColor(pooled, self._cv2.COLOR_RGB2GRAY)
        return self._cv2.resize(grey, (_ATARI_SIDE, _ATARI_SIDE), interpolation=self._cv2.INTER_AREA)[..., None]


class FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    """Gives each camera as (stack, H, W, C): its frames at the last `recipe.stack` decisions, oldest first.

    Before the episode's start they are zeros, as in SB3's VecFrameStack. Between decisions the stack stays as it is.
    """

    def __init__(self, env: Env, recipe: Recipe) -> None:
        super().__init__(env)
        self._recipe = recipe
        self._specs: dict[tuple[Any, ...], FrameSpec] = {}
        self.observation_space = self._stacked_space(env.observation_space, ())
        if not self._specs:
            raise LatentpilotError(
                f"env.stack stacks the images in an observation, and {recipe.id} has none. "
                "For motion in rendered frames, use agent.history."
            )

    def _stacked_space(self, space: spaces.Space[Any], path: tuple[Any, ...]) -> spaces.Space[Any]:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self._stacked_space(part, (*path, key))) for key, part in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(self._stacked_space(part, (*path, key)) for key, part in enumerate(space))
        # A goal is one picture, not a film.
        if not isinstance(space, spaces.Box) or any(key in GOALS for key in path):
            return space
        if (spec := infer_spec(space.shape, space.dtype, self._recipe.layout)) is None:
            return space
        self._specs[path] = spec
        bounds = np.minimum(space.low, 0), np.maximum(space.high, 0)
        low, high = (spec.channels_last(bound[None]).repeat(self._recipe.stack, 0) for bound in bounds)
        return spaces.Box(low, high, dtype=low.dtype.type)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        observation, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        self._stacks = {path: np.zeros((self._recipe.stack, *s.hwc), s.dtype) for path, s in self._specs.items()}
        return self._stacked(observation, (), True), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        push = self._steps % self._recipe.repeat == 0 or terminated or truncated
        return self._stacked(observation, (), push), reward, terminated, truncated, info

    def _stacked(self, value: Any, path: tuple[Any, ...], push: bool) -> Any:
        if spec := self._specs.get(path):
            if push:
                newest = spec.channels_last(np.asarray(value)[None])
                self._stacks[path] = np.concatenate([self._stacks[path][1:], newest])
            return self._stacks[path]
        if isinstance(value, dict):
            return {key: self._stacked(part, (*path, key), push) for key, part in value.items()}
        if isinstance(value, tuple | list) and any(camera[: len(path)] == path for camera in self._specs):
            return tuple(self._stacked(part, (*path, key), push) for key, part in enumerate(value))
        return value
