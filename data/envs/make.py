"""Builds the Gymnasium env that a recipe names, and finds its time limit."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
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
# Where Gymnasium's and gym's TimeLimit, MiniGrid and Meta-World keep theirs.
_LIMITS = "_max_episode_steps", "max_episode_steps", "max_steps", "max_path_length"


def names_code(env: str) -> bool:
    """Whether building this env imports a file or module of the recipe's own choosing."""
    return ":" in env


@contextmanager
def surroundings(recipe: Recipe) -> Iterator[None]:
    """While it lasts, the env finds the modules beside it, and its packages load so as to render without a display."""
    source = recipe.id.rpartition(":")[0]
    beside = source.endswith(".py")
    folder = str(Path(source).resolve().parent) if beside else os.getcwd()
    # SDL complains on standard error where the second is unset. Its dummy driver would blank some envs.
    headless = {"MUJOCO_GL": "egl", "XDG_RUNTIME_DIR": "/nonexistent"}
    with ExitStack() as undo:
        if source and folder not in sys.path:
            sys.path.insert(0 if beside else len(sys.path), folder)
            undo.callback(sys.path.remove, folder)
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            for name in headless.keys() - os.environ.keys():
                os.environ[name] = headless[name]
                undo.callback(_unset, name)
        yield


def _unset(name: str) -> None:
    # Gymnasium reads this one only when it first renders, and cannot be told in another way.
    if name != "MUJOCO_GL" or "mujoco" not in sys.modules:
        os.environ.pop(name, None)


def make_env(recipe: Recipe, spec: EnvSpec | None = None) -> gym.Env[Any, Any]:
    """Build the env with its own physics, reward and time limit, able to render if it knows how.

    It has the recipe's no-ops, Atari frames and stack. It neither repeats nor maps actions: `Agent.act` does.
    """
    try:
        with surroundings(recipe):
            env = _build(recipe, spec)
    except gym.error.DependencyNotInstalled as error:
        extra = next((extra for word, extra in _EXTRAS.items() if word in str(error).lower()), None)
        advice = f"the {extra} extra.\n{install_hint(extra)}" if extra else f"another package: {error}"
        raise LatentpilotError(f"{recipe.id} needs {advice}") from error
    if recipe.max_episode_steps:
        # The outermost limit is ours, and decides alone.
        for layer in [layer for layer in _layers(env) if type(layer).__name__ == "TimeLimit"][1:]:
            layer._max_episode_steps = sys.maxsize
    for path, value in recipe.attributes.items():
        # shimmy's adapter reads attributes from the env within, but does not write them.
        inner: Any = getattr(env.unwrapped, "gym_env", None)
        _set_number(inner.unwrapped if is_old(inner) else env.unwrapped, path, value)
    return wrap(env, recipe)


def time_limit(env: gym.Env[Any, Any]) -> int | None:
    """The most steps that an episode takes, if the env says so."""
    limits = [vars(layer).get(name) for layer in _layers(env) for name in _LIMITS]
    # ALE counts frames, and a step may be a random number of them.
    arguments = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
    if frames := arguments.get("max_num_frames_per_episode"):
        limits.append(frames // int(np.min(arguments.get("frameskip", 4))))
    return min((limit for limit in limits if isinstance(limit, int) and 0 < limit < sys.maxsize), default=None)


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Env) or is_old(env):
        yield env
        env = vars(env).get("env", vars(env).get("gym_env"))


def _build(recipe: Recipe, spec: EnvSpec | None) -> gym.Env[Any, Any]:
    source, _, name = recipe.id.rpartition(":")
    if source and callable(creator := getattr(_import_source(source), name, None)):
        return _create(creator, {}, None, recipe)
    if source and name not in gym.registry and (old := old_spec(name)):
        return _create(_creator(old), old.kwargs, old.max_episode_steps, recipe)
    spec = spec or _find_spec(name, source)
    return gym.make(spec, recipe.max_episode_steps, disable_env_checker=True, **_arguments(_creator(spec), recipe))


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
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise LatentpilotError(f"The env's module {source} cannot be imported: {error}.") from error
    path = Path(source).resolve()
    found = importlib.util.spec_from_file_location(f"_env_{path.stem}", path)
    if not path.is_file() or found is None or found.loader is None:
        raise LatentpilotError(f"The env's file {source} does not exist.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except ImportError as error:
        if "relative import" not in str(error):
            raise
        raise LatentpilotError(
            f"{source} is a part of a package, as it makes a relative import. From the folder that holds the package, "
            f"name it as package.module:Class, such as {path.parent.name}.{path.stem}:Class."
        ) from error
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
    # On a Wrapper's class it is a property.
    metadata = declared if isinstance(declared := getattr(creator, "metadata", None), dict) else {}
    # An env with the old gym's "render.modes" is told the mode when it renders, not when it is built.
    modes = [] if "render.modes" in metadata else metadata.get("render_modes")
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "render_mode" in parameters:
        renders = not modes or "rgb_array" in modes
    else:
        renders = open_ended and (modes is None or "rgb_array" in modes)
    return {"render_mode": "rgb_array", **recipe.args} if renders else dict(recipe.args)


def _set_number(env: object, path: str, value: float) -> None:
    *parents, name = path.split(".")
    owner = None if "._" in f".{path}" else reduce(lambda holder, part: getattr(holder, part, None), parents, env)
    if not isinstance(getattr(owner, name, None), int | float):
        raise LatentpilotError(f"env.attributes names {path}, which is not a public number of this env.")
    setattr(owner, name, value)
