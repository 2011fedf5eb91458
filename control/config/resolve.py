"""Layers defaults, a preset, a stored recipe, a config file and options into one `Settings`."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Protocol, get_args, get_origin, runtime_checkable

import msgspec

from ...data.envs.recipe import TRAINING_ONLY, Recipe
from ...data.errors import LatentpilotError
from ...data.system.files import PathLike
from ...data.system.progress import say
from .settings import Settings

# Dotted names to values, such as {"sac.gamma": 0.99}. Nested tables work too.
Overrides = Mapping[str, Any]
# Settings that are no more, and their successors. Stored runs lose them; a user who gives one is told.
_DROPPED = {"run.tape_mb": "run.frames_mb"}


@runtime_checkable
class CommandLine(Protocol):
    """Overrides that were typed for this one command. A config file or a dict may serve several, and hold more."""

    def refuse(self, why: str, *names: str) -> None: ...


def resolve(
    env: str,
    config: PathLike | None = None,
    overrides: Overrides | None = None,
    stored: Recipe | None = None,
    earlier: Mapping[str, Any] | None = None,
    encoder: str = "",
    **flags: Any,
) -> Settings:
    """Later layers win. `flags` are tables such as `ae={"steps": 100}`, in which None means "not given".

    `earlier` is all the settings of a run that is being resumed. They stand in for the preset and the stored recipe.
    `encoder` is an `Encoder.label`, for the presets that are named "ENV with LABEL".
    """
    given = {section: {k: v for k, v in table.items() if v is not None} for section, table in flags.items()}
    chosen = _merge(_read(Path(config)) if config else {}, _nest(overrides or {}), given, {"env": {"id": env}})
    presets = _presets(env, encoder) if chosen.get("preset", True) else []
    below = (
        [_resumed(earlier, chosen)] if earlier else [*presets, {"env": msgspec.to_builtins(stored)} if stored else {}]
    )
    tree = _merge(*below, chosen)
    try:
        settings = msgspec.convert(tree, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise LatentpilotError(_explain(str(error))) from error
    if isinstance(overrides, CommandLine):
        _refuse_inapplicable(overrides, settings.env)
    return settings


def _refuse_inapplicable(given: CommandLine, env: Recipe) -> None:
    """A preset or a stored recipe may hold settings that the rest rules out, but what is typed must apply."""
    real = "env.hz", "env.neutral", "env.max_change", "env.stall_seconds", "env.frozen_seconds"
    for applies, needs, *names in (
        (env.realtime, "--realtime", *real),
        (env.realtime and env.neutral == "hold", "--neutral hold", "env.home"),
        (env.repeat > 1, "an env.repeat above 1", "env.draw_method"),
        (env.args.get("continuous", True), "continuous actions", "env.action_matrix"),
    ):
        if not applies:
            given.refuse(f"it needs {needs}", *names)


def _resumed(earlier: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A new budget, in steps or in minutes, replaces both of the old ones."""
    renewed = [name for name in ("agent", "ae") if {"steps", "minutes"} & chosen.get(name, {}).keys()]
    tree = _merge(earlier, {name: {"steps": None, "minutes": None} for name in renewed})
    for table, name in (dropped.split(".") for dropped in _DROPPED):
        tree[table] = {key: value for key, value in tree.get(table, {}).items() if key != name}
    return tree


def stored_settings(earlier: Mapping[str, Any]) -> Settings:
    """Those of a run or an agent, which may have been written before some settings came or went."""
    return resolve(earlier["env"]["id"], earlier=earlier)


def resolve_after(
    recorded: Recipe | None,
    env: str,
    config: PathLike | None,
    overrides: Overrides | None,
    earlier: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Settings:
    """Resolve for a stage that follows a recording. If that was of the same env, its options carry over, and say so."""
    fresh = resolve(env, config, overrides, None, earlier, **flags)
    if earlier or recorded is None or recorded.id != env:
        return fresh
    settings = resolve(env, config, overrides, recorded, **flags)
    ours, usual = (msgspec.structs.asdict(each.env) for each in (settings, fresh))
    if carried := [f"env.{name}={value}" for name, value in ours.items() if value != usual[name]]:
        say(f"As when the frames were recorded: {', '.join(carried)}")
    return settings


def resolve_to_play(env: str, config: PathLike | None, overrides: Overrides | None, stored: Recipe | None) -> Settings:
    """Resolve for playing what has been trained: its own recipe stands in for the preset."""
    settings = resolve(env, config, {"preset": False, **(overrides or {})}, stored)
    if isinstance(overrides, CommandLine):
        overrides.refuse("the env is played as it is", "checks", *TRAINING_ONLY)
        _refuse_inapplicable(overrides, settings.env)
    return settings


def _presets(env: str, encoder: str) -> list[dict[str, Any]]:
    tables = _read(Path(__file__).parents[1] / "presets.toml")
    names = env, f"{env} with {encoder}"
    return [table for pattern, table in tables.items() if any(fnmatchcase(name, pattern) for name in names)]


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LatentpilotError(
            f"{path} is not a UTF-8 TOML file: {error}. Write one setting a line, such as sac.gamma = 0.99"
        ) from error


def _nest(overrides: Overrides) -> dict[str, Any]:
    trees = []
    for name, value in overrides.items():
        # An attribute's name has dots of its own.
        for part in reversed(name.split(".", 2 if name.startswith("env.attributes.") else -1)):
            value = {part: value}
        trees.append(value)
    return _merge(*trees)


def _merge(*trees: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for tree in trees:
        for key, value in tree.items():
            both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = _merge(merged[key], value) if both else value
    return merged


def setting_names() -> list[str]:
    return [name for name, _ in _fields()]


def _choices() -> dict[str, str]:
    """The allowed words of each setting that takes one."""
    return {
        name: ", ".join(sorted(map(repr, get_args(option))))
        for name, kind in _fields()
        for option in (kind, *get_args(kind))
        if get_origin(option) is Literal
    }


def _fields(section: Any = Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in msgspec.structs.fields(section):
        if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct):
            yield from _fields(field.type, f"{field.name}.")
        else:
            yield prefix + field.name, field.type


def _explain(message: str) -> str:
    problem, _, place = message.partition(" - at `$.")
    place = place.rstrip("`")
    unknown = re.search(r"unknown field `(.*)`", problem)
    if not unknown:
        choices = _choices().get(place)
        problem = f"Choose from {choices}" if choices else problem
        return f"The setting {place} is not valid. {problem}."
    name, names = f"{place}.{unknown[1]}".lstrip("."), setting_names()
    if name in _DROPPED:
        return f"The setting {name} has been replaced by {_DROPPED[name]}. See CHANGELOG.md."
    close = [known for known in names if known.endswith(f".{unknown[1]}")] or difflib.get_close_matches(name, names)
    return f"There is no setting {name}. " + (
        f"Did you mean {' or '.join(close)}?" if close else "See docs/settings.md."
    )
