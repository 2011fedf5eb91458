"""Cheaper ways to get the very same pixels from an env."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ..errors import LatentpilotError


def as_frame(picture: Any) -> Any:
    """A Pillow image as an array, in colour if its values are no brightnesses. Anything else stays as it is."""
    if not hasattr(picture, "getbands"):
        return picture
    return np.asarray(picture.convert("RGB") if picture.mode in ("1", "P", "PA", "CMYK", "YCbCr", "HSV") else picture)


def render(env: gym.Env[Any, Any]) -> Any:
    """`env.render()`. Gymnasium's own envs spend most of it on reading sprites again, and on a slow copy.

    Speeding them up means swapping two of pygame's functions, so this is for our own worker processes.
    """
    pygame = sys.modules.get("pygame")
    if pygame is None or not type(env.unwrapped).__module__.startswith("gymnasium.envs."):
        return as_frame(env.render())
    view, load = pygame.surfarray.pixels3d, pygame.image.load

    def pixels(surface: Any) -> NDArray[np.uint8]:
        # Another env might draw through this array, but these only read it.
        if surface.get_flags() & pygame.SRCALPHA or surface.get_colorkey():
            return view(surface)
        packed = np.empty((surface.get_height(), surface.get_width(), 3), np.uint8)
        pygame.image.frombuffer(packed, surface.get_size(), "RGB").blit(surface, (0, 0))
        return packed.swapaxes(0, 1)

    pygame.surfarray.pixels3d, pygame.image.load = pixels, lambda *source: _sprite(load, *source).copy()
    try:
        return as_frame(env.render())
    finally:
        pygame.surfarray.pixels3d, pygame.image.load = view, load


@lru_cache(64)
def _sprite(load: Callable[..., Any], *source: Any) -> Any:
    return load(*source)


class Drawing:
    """Skips an env's drawing on steps whose frames nobody sees."""

    def __init__(self, env: gym.Env[Any, Any], method: str) -> None:
        self._env, self._method = env.unwrapped, method
        if not callable(getattr(self._env, method, None)):
            raise LatentpilotError(f"env.draw_method names {method}, which {type(self._env).__name__} does not have.")
        self._draw = getattr(self._env, method)
        space = self._env.observation_space
        self._blank = np.zeros(space.shape or (), space.dtype)
        self._owed: Callable[[], Any] = self._draw
        self._safe = True

    def _postpone(self, *args: Any, **kwargs: Any) -> NDArray[Any]:
        self._owed = partial(self._draw, *args, **kwargs)
        return self._blank

    def skip(self, step: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        if not self._safe:
            return step()
        setattr(self._env, self._method, self._postpone)
        try:
            result = step()
        finally:
            setattr(self._env, self._method, self._draw)
        # A wrapper that reads or changes frames must see every one of them.
        self._safe = result[0] is self._blank
        return result

    def finish(self, observation: Any) -> Any:
        """Draw after all, if the episode ended on a skipped step."""
        return self._owed() if observation is self._blank else observation
