"""Options that several commands share, and their parsing."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..data.errors import LatentpilotError

_ENV = "Env"
_AE = "Encoder"
_COMMON = "Common"
_REAL = "Real time"
_BY_CAMERA = "With several cameras, repeat it as CAMERA=VALUE."

Env = Annotated[str, Argument(metavar="ENV", help="A Gymnasium id, module:id, or file.py:Class.", show_default=False)]
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar="KEY=VALUE", help="An argument for the env; repeatable.", rich_help_panel=_ENV),
]
MaxEpisodeSteps = Annotated[int | None, Option(min=1, help="The env's time limit.", rich_help_panel=_ENV)]
Workers = Annotated[int | None, Option(min=1, help="Env processes. Default: 2 to 8.", rich_help_panel=_ENV)]
Observe = Annotated[
    list[str] | None,
    Option(metavar="KEY", help="Use only these inputs, info/NAME and render too; repeatable.", rich_help_panel=_ENV),
]
Ignore = Annotated[
    list[str] | None, Option(metavar="KEY", help="Leave an input out; repeatable.", rich_help_panel=_ENV)
]

Realtime = Annotated[
    bool,
    Option("--realtime", help="One env on the wall clock, never copied, paused or reseeded.", rich_help_panel=_REAL),
]
Hz = Annotated[float | None, Option(metavar="N", help="Control steps a second.", rich_help_panel=_REAL)]
Neutral = Annotated[
    str | None,
    Option(metavar="VALUES|hold", help="The action that stops the env, such as 0,0.", rich_help_panel=_REAL),
]
MaxChange = Annotated[
    str | None,
    Option(metavar="VALUES", help="The most that the action may change in a step.", rich_help_panel=_REAL),
]

LatentDim = Annotated[int | None, Option(min=1, help="Numbers per frame. Default: 32.", rich_help_panel=_AE)]
Key = Annotated[str | None, Option(help="Train for this camera only.", rich_help_panel=_AE)]
Crop = Annotated[
    list[str] | None,
    Option(metavar="TOP,BOTTOM,LEFT,RIGHT", help=f"Pixels to remove from each edge. {_BY_CAMERA}", rich_help_panel=_AE),
]
Size = Annotated[
    list[str] | None, Option(metavar="HxW", help=f"Resize to this height and width. {_BY_CAMERA}", rich_help_panel=_AE)
]
Encoders = Annotated[
    list[str] | None,
    Option("--encoder", metavar="ENCODER", help=f"A frozen encoder: ours, a .zip, a .pkl or hf:NAME. {_BY_CAMERA}"),
]

Dataset = Annotated[Path | None, Option(help="Use these frames instead of collecting.")]
Address = Annotated[str | None, Option(metavar="RAY", help="Spread the work over this Ray cluster: HOST:PORT or auto.")]
Frames = Annotated[int | None, Option(min=1, help="Frames to record. Default: 5000, or the preset's.")]
Algo = Annotated[
    str | None,
    Option(help="sac, td3, ddpg, tqc, dqn, ppo, a2c or recurrent-ppo. Default: sac for continuous actions, else ppo."),
]
Her = Annotated[bool, Option("--her", help="Relabel goals in hindsight, in an env with achieved and desired goals.")]
Demos = Annotated[Path | None, Option(metavar="DATASET", help="Start the replay from recorded actions and rewards.")]
Resume = Annotated[
    bool, Option("--resume", help="Carry on from the last checkpoint, with its settings.", rich_help_panel=_COMMON)
]
Steps = Annotated[int | None, Option(min=1, help="Budget in the env's own steps.")]
Minutes = Annotated[float | None, Option(help="Wall-clock budget for the whole command.")]
Video = Annotated[Path | None, Option(metavar="FILE", help="Film the first evaluation episode, as .mp4.")]

Seed = Annotated[int, Option(min=0, max=2**30, help="Seeds everything that is random.", rich_help_panel=_COMMON)]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=_COMMON)]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.", rich_help_panel=_COMMON)]
Sets = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Any setting, such as sac.gamma=0.99; repeatable.", rich_help_panel=_COMMON
    ),
]
Force = Annotated[bool, Option("--force", help="Replace an earlier result.", rich_help_panel=_COMMON)]
Json = Annotated[bool, Option("--json", help="Print one JSON object.", rich_help_panel=_COMMON)]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def _value(text: str) -> Any:
    """A TOML value or a Python constant; anything else is text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for toml in (
        text,
        f"[{text[1:-1]}]" if text[:1] + text[-1:] == "()" else "",
        re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text),
    ):
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {toml}")["value"]
            return value if isinstance(value, str | int | float | list | dict) else text
    return text


def parse_pairs(option: str, pairs: list[str] | None, prefix: str = "") -> dict[str, Any]:
    for pair in pairs or []:
        if "=" not in pair:
            raise LatentpilotError(f"{option} takes KEY=VALUE, not {pair!r}.")
    return {prefix + key.strip(): _value(text.strip()) for key, text in (pair.split("=", 1) for pair in pairs or [])}


def _numbers(option: str, text: str | None, form: str, separator: str) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.lower().split(separator)]
    if len(parts) != len(form.split(separator)) or not all(part.isdecimal() for part in parts):
        raise LatentpilotError(f"{option} takes whole numbers as {form}, not {text!r}.")
    return tuple(map(int, parts))


def _floats(option: str, text: str | None, other: str = "") -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("[]()").split(",")]
    except ValueError:
        raise LatentpilotError(f"{option} takes numbers with commas between them{other}, not {text!r}.") from None


def real_time(realtime: bool, hz: float | None, neutral: str | None, max_change: str | None) -> dict[str, Any]:
    """The settings for a real env. Any of these options turns real time on, so that no robot is copied by mistake."""
    named = {
        "env.hz": hz,
        "env.neutral": neutral if neutral == "hold" else _floats("--neutral", neutral, ", or hold"),
        "env.max_change": _floats("--max-change", max_change),
    }
    given = {name: value for name, value in named.items() if value is not None}
    return given | {"env.realtime": True} if given or realtime else {}


def parse_size(text: str | None) -> Any:
    return _numbers("--size", text, "HxW", "x")


def _parse_crop(text: str | None) -> Any:
    return _numbers("--crop", text, "TOP,BOTTOM,LEFT,RIGHT", ",")


def _by_camera(option: str, texts: list[str] | None) -> tuple[str | None, dict[str, str]]:
    """The value for all cameras, and those for single ones. A file's name may hold "=" too."""
    common = [text for text in texts or [] if "=" not in text or Path(text).exists()]
    if len(common) > 1:
        raise LatentpilotError(f"{option} was given twice. With several cameras, write {option} CAMERA=VALUE.")
    pairs = (text.split("=", 1) for text in texts or [] if text not in common)
    return next(iter(common), None), {key.strip(): value for key, value in pairs}


def encoders(texts: list[str] | None) -> str | dict[str, str] | None:
    common, each = _by_camera("--encoder", texts)
    if common and each:
        raise LatentpilotError("Give one --encoder for all cameras, or one for each as CAMERA=ENCODER.")
    return each or common


def settings(
    sets: list[str] | None,
    *,
    env_args: list[str] | None = None,
    max_episode_steps: int | None = None,
    workers: int | None = None,
    frames: int | None = None,
    latent_dim: int | None = None,
    key: str | None = None,
    crop: list[str] | None = None,
    size: list[str] | None = None,
    observe: list[str] | None = None,
    ignore: list[str] | None = None,
) -> dict[str, Any]:
    """The settings that a command's options stand for."""
    (common_crop, crops), (common_size, sizes) = _by_camera("--crop", crop), _by_camera("--size", size)
    named = {
        "env.observe": [name.strip() for text in observe or [] for name in text.split(",")] or None,
        "env.ignore": [name.strip() for text in ignore or [] for name in text.split(",")] or None,
        "env.max_episode_steps": max_episode_steps,
        "workers": workers,
        "collect.frames": frames,
        "ae.latent_dim": latent_dim,
        "ae.key": key,
        "ae.crop": _parse_crop(common_crop),
        "ae.size": parse_size(common_size),
        "ae.crops": {camera: _parse_crop(text) for camera, text in crops.items()} or None,
        "ae.sizes": {camera: parse_size(text) for camera, text in sizes.items()} or None,
    }
    given = {name: value for name, value in named.items() if value is not None}
    return parse_pairs("--set", sets) | parse_pairs("--env-arg", env_args, "env.args.") | given
