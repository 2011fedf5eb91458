"""Envs that were written for the old `gym`, made into Gymnasium ones by shimmy.

`gym` is never imported here: an env that needs it has done so already.
"""

import inspect
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ..errors import import_extra


def is_old(env: object) -> bool:
    return isinstance(env, getattr(sys.modules.get("gym"), "Env", ()))


def old_spec(name: str) -> EnvSpec | None:
    """What the old registry holds under this id. `gym.make` is avoided, as its wrappers suit one API only."""
    if (gym := sys.modules.get("gym")) is None:
        return None
    try:
        spec = gym.spec(name)
    except gym.error.Error:
        return None
    arguments = getattr(spec, "kwargs", None) or getattr(spec, "_kwargs", {})
    return EnvSpec(name, spec.entry_point, max_episode_steps=spec.max_episode_steps, kwargs=arguments)


def modernise(env: Any, name: str) -> gymnasium.Env[Any, Any]:
    """The env's own methods, such as `compute_reward`, stay within reach of `get_wrapper_attr`."""
    shimmy: Any = import_extra("shimmy.openai_gym_compatibility", "old-gym", f"{name}, an env for the old gym,")
    if _resets_with_info(env):
        return shimmy.GymV26CompatibilityV0(env=env)
    return _Before26(shimmy.GymV21CompatibilityV0(env=env), env)


def _resets_with_info(env: Any) -> bool:
    """Neither gym's version nor a signature tells the APIs apart: each is found under the other's release."""
    first = env.reset()
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        return False
    # The observation itself may be a pair that ends in a dict.
    parts = getattr(env.observation_space, "spaces", None)
    return not (isinstance(parts, tuple | list) and len(parts) == 2 and _has_keys(parts[1], first[1]))


def _has_keys(space: Any, value: dict[str, Any]) -> bool:
    return isinstance(parts := getattr(space, "spaces", None), dict) and parts.keys() == value.keys()


class _Before26(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Renders only when asked, where shimmy would at every step, and seeds in whichever way the env allows."""

    def __init__(self, env: gymnasium.Env[Any, Any], old: Any) -> None:
        super().__init__(env)
        self._old = old
        modes = old.metadata.get("render.modes") or old.metadata.get("render_modes")
        self._renders = "rgb_array" in modes if modes else "mode" in inspect.signature(old.render).parameters
        self.metadata = {"render_fps": old.metadata.get("video.frames_per_second"), **old.metadata}

    @property
    def render_mode(self) -> str | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "rgb_array" if self._renders else None

    def render(self) -> Any:
        return self._old.render(mode="rgb_array") if self._renders else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        gymnasium.Env.reset(self.env, seed=seed)
        if seed is not None and "seed" in inspect.signature(self._old.reset).parameters:
            return self._old.reset(seed=seed), {}
        if seed is not None and hasattr(self._old, "seed"):
            self._old.seed(seed)
        return self._old.reset(), {}
