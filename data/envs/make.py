"""Builds the Gymnasium env that a recipe names."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from ..errors import LatentpilotError, import_extra, install_hint
from .old_gym import is_old, modernise, old_spec
from .recipe import Recipe
from .wrappers import wrap

# The only packages that an id imports without being named: id pattern, module, and our extra for it.
_KNOWN_PACKAGES = (
    (r"ALE/|\w+NoFrameskip-v", "ale_py", "atari"),
    (r"dm_control/", "dm_control", "dm-control"),
    (r"dm_control/", "shimmy", "dm-control"),
)
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}


def names_code(env: str) -> bool:
    """Whether building this env imports a file or module of the recipe's own choosing."""
    return ":" in env


def registered_spec(env: str) -> EnvSpec | None:
    """The registration of an id in this process, which a worker would not otherwise see."""
    return gym.registry.get(env)


def allow_headless() -> None:
    """Let envs render without a display. It must come before their packages are imported."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        # SDL complains on standard error where this is unset. Its dummy driver would blank some envs.
        os.environ.setdefault("XDG_RUNTIME_DIR", "/nonexistent")


def make_env(recipe: Recipe, spec: EnvSpec | None = None) -> gym.Env[Any, Any]:
    """Build the env with its own physics, reward and time limit, able to render if it knows how.

    It has the recipe's no-ops, Atari frames and stack. It neither repeats nor maps actions: `Agent.act` does.
    """
    allow_headless()
    source, _, name = recipe.id.rpartition(":")
    try:
        module = _import_source(source) if source else None
        if module is not None and callable(creator := getattr(module, name, None)):
            env = _create(creator, {}, None, recipe)
        elif source and name not in gym.registry and (old := old_spec(name)):
            env = _create(_creator(old), old.kwargs, old.max_episode_steps, recipe)
        else:
            spec = spec or _find_spec(name, source)
            arguments = _arguments(_creator(spec), recipe)
            env = gym.make(spec, recipe.max_episode_steps, disable_env_checker=True, **arguments)
    except gym.error.DependencyNotInstalled as error:
        extra = next((extra for word, extra in _EXTRAS.items() if word in str(error).lower()), None)
        advice = f"the {extra} extra.\n{install_hint(extra)}" if extra else f"another package: {error}"
        raise LatentpilotError(f"{recipe.id} needs {advice}") from error
    for path, value in recipe.attributes.items():
        # shimmy's adapter reads attributes from the env within, but does not write them.
        inner: Any = getattr(env.unwrapped, "gym_env", None)
        _set_number(inner.unwrapped if is_old(inner) else env.unwrapped, path, value)
    return wrap(env, recipe)


def _creator(spec: EnvSpec) -> Any:
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _create(creator: Callable[..., Any], usual: dict[str, Any], limit: int | None, recipe: Recipe) -> gym.Env[Any, Any]:
    """Build an env that Gymnasium's registry does not hold. `usual` and `limit` yield to the recipe's."""
    env = creator(**usual | _arguments(creator, recipe))
    if is_old(env):
        env = modernise(env, recipe.id)
    if not isinstance(env, gym.Env):
        raise LatentpilotError(f"{recipe.id} gave a {type(env).__name__}, which is not a gymnasium.Env.")
    limit = recipe.max_episode_steps or limit
    return TimeLimit(env, limit) if limit else env


def _import_source(source: str) -> Any:
    if not source.endswith(".py"):
        sys.path.append(os.getcwd())
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise LatentpilotError(f"The env's module {source} cannot be imported: {error}.") from error
    path = Path(source).resolve()
    found = importlib.util.spec_from_file_location(f"_env_{path.stem}", path)
    if not path.is_file() or found is None or found.loader is None:
        raise LatentpilotError(f"The env's file {source} does not exist.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _find_spec(name: str, source: str) -> EnvSpec:
    if name.startswith("latentpilot/"):
        importlib.import_module(".examples", __package__)
    for pattern, module, extra in _KNOWN_PACKAGES:
        if re.match(pattern, name):
            import_extra(module, extra, name)
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        if source:
            raise LatentpilotError(f"{source} neither defines nor registers an env named {name}.") from error
        raise LatentpilotError(
            f"Unknown env {name}: {error}\nGive a Gymnasium id, module:id for one that a package registers, "
            "or file.py:Class."
        ) from error


def _arguments(creator: Callable[..., Any] | None, recipe: Recipe) -> dict[str, Any]:
    """Ask for `rgb_array` wherever it can be given, as the env is made before its observation is known."""
    parameters = inspect.signature(creator).parameters if creator else {}
    metadata = getattr(creator, "metadata", {})
    # An env with the old gym's "render.modes" is told the mode when it renders, not when it is built.
    modes = [] if "render.modes" in metadata else metadata.get("render_modes")
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "render_mode" in parameters:
        renders = not modes or "rgb_array" in modes
    else:
        renders = open_ended and (modes is None or "rgb_array" in modes)
    return {"render_mode": "rgb_array", **recipe.args} if renders else dict(recipe.args)


def _set_number(env: object, path: str, value: float) -> None:
    *parents, name = parts = path.split(".")
    owner = (
        None if any(part.startswith("_") for part in parts) else reduce(lambda o, p: getattr(o, p, None), parents, env)
    )
    if not isinstance(getattr(owner, name, None), int | float):
        raise LatentpilotError(f"env.attributes names {path}, which is not a public number of this env.")
    setattr(owner, name, value)
