"""The error that users can act on."""

import importlib
from types import ModuleType


class LatentpilotError(Exception):
    """A mistake or a fault outside latentpilot. The message names the thing, the cause and the way out."""


def install_hint(extra: str) -> str:
    return f'In your latentpilot checkout, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LatentpilotError(f"{purpose} needs the {extra} extra ({error}).\n{install_hint(extra)}") from error
