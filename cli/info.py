"""The `info` command."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from .. import control
from .options import JSON
from .output import reporting


def info(
    path: Annotated[Path, Argument(metavar="PATH", help="A dataset, an encoder, an agent or a run's folder.")],
    as_json: Annotated[bool, Option(JSON.flag, help=JSON.help, rich_help_panel=JSON.panel)] = False,
) -> None:
    """Say what a dataset, an encoder or an agent holds."""
    with reporting(as_json):
        found = control.info(path)
    print(json.dumps(found) if as_json else "\n".join(_lines(found)))


def answer_at_once(words: list[str]) -> None:
    """Run a plain `info PATH [--json]` and exit. Building Typer's parser would take longer than the answer does."""
    paths = [word for word in words[1:] if word != "--json"]
    if words[:1] == ["info"] and len(paths) == 1 and not paths[0].startswith("-"):
        try:
            info(Path(paths[0]), "--json" in words)
        except Exit as error:
            sys.exit(error.exit_code)
        sys.exit(0)


def _lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found['kind'].capitalize()} {found['path']}"
    yield from (f"  {line}" for line in _facts(found))
    for part in filter(None, map(found.get, ("dataset", "encoder", "agent"))):
        yield from (f"  {line}" for line in _lines(part))


def _facts(found: dict[str, Any]) -> Iterator[str]:
    if found.get("env"):
        yield f"Env: {found['env']}"
    if found["kind"] == "dataset":
        yield f"{found['frames']:,} frames in {found['episodes']:,} episodes, {found['bytes'] / 1e6:,.1f} MB"
    if found["kind"] == "agent":
        yield f"Policy kept at {found['env_steps'] or 0:,} env steps" if found["has_policy"] else "No policy saved yet"
    for key, camera in found.get("cameras", {}).items():
        yield f'Camera "{key}": {_camera(camera)}'
    for key, encoder in found.get("encoders", {}).items():
        psnr = "" if encoder["val_psnr"] is None else f", held-out PSNR {encoder['val_psnr']:.2f} dB"
        yield f'"{key}": {_camera(encoder["camera"])}, to {encoder["latent_dim"]} latents{psnr}'
    for name in ("columns", "sensors"):
        if found.get(name):
            yield f"{name.capitalize()}: {', '.join(found[name])}"


def _camera(camera: dict[str, Any]) -> str:
    kinds = " and ".join(dict.fromkeys(camera["kinds"]))
    text = f"{camera['height']}x{camera['width']}x{camera['channels']} {kinds} ({camera['dtype']})"
    if any(camera.get("crop", ())):
        text += f", cropped by {','.join(map(str, camera['crop']))}"
    return text + (f", resized to {'x'.join(map(str, camera['size']))}" if camera.get("size") else "")
