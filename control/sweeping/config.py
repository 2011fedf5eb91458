"""Settings as a config file for `run`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ...data.envs.recipe import Recipe
from ..config.settings import Settings
from .cluster import need


def config_for(settings: Settings) -> tuple[str, list[str]]:
    """TOML with all that differs from the defaults, and the `--set` values for what is None, which TOML lacks."""
    ours, usual = (msgspec.to_builtins(each) for each in (settings, Settings(Recipe(settings.env.id))))
    unset: list[str] = []
    text = need("tomli_w").dumps(_differences(ours, usual, "", unset) | {"preset": False})
    return "".join(f"# Also give --set {name!r}\n" for name in unset) + text, unset


def _differences(ours: Mapping[str, Any], usual: Mapping[str, Any], prefix: str, unset: list[str]) -> dict[str, Any]:
    found = {}
    for name, value in ours.items():
        if name in usual and value == usual[name]:
            continue
        if value is None:
            unset.append(f"{prefix}{name}=none")
        elif isinstance(value, Mapping):
            found[name] = _differences(value, usual.get(name, {}), f"{prefix}{name}.", unset)
        else:
            found[name] = value
    return found
