"""Options that several commands share, in the groups that `--help` shows, and their parsing."""

import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from ..data.errors import LatentpilotError
from .declare import Option

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def _value(text: str) -> Any:
    """A TOML value or a Python constant; anything else is text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    as_list = f"[{text[1:-1]}]" if text[:1] + text[-1:] == "()" else ""
    for toml in (text, as_list, re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text)):
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {toml}")["value"]
            return value if isinstance(value, str | int | float | list | dict) else text
    return text


def pairs(flag: str, texts: list[str], prefix: str = "", parse: Callable[[str], Any] = _value) -> dict[str, Any]:
    found = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise LatentpilotError(f"{flag} takes KEY=VALUE, not {text!r}.")
        if prefix + key in found:
            raise LatentpilotError(f"{flag} {key} was given more than once, but takes one value.")
        found[prefix + key] = parse(value)
    return found


def whole_numbers(flag: str, form: str, separator: str, text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.lower().split(separator)]
    if len(parts) != len(form.split(separator)) or not all(part.isdecimal() for part in parts):
        raise LatentpilotError(f"{flag} takes whole numbers as {form}, not {text!r}.")
    return tuple(map(int, parts))


def _floats(flag: str, text: str, word: str | None = None) -> list[float] | str:
    try:
        return text if text == word else [float(part) for part in text.strip("[]()").split(",")]
    except ValueError:
        other = f", or {word}" if word else ""
        raise LatentpilotError(f"{flag} takes numbers with commas between them{other}, not {text!r}.") from None


def _names(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _by_camera(flag: str, texts: list[str], parse: Callable[[str], Any]) -> tuple[Any, dict[str, Any]]:
    """The value for all cameras, and those for single ones. A file's name may hold "=" too."""
    common = [text for text in texts if "=" not in text or Path(text).exists()]
    if len(common) > 1:
        raise LatentpilotError(f"{flag} was given twice. With several cameras, write {flag} CAMERA=VALUE.")
    return parse(common[0]) if common else None, pairs(flag, [text for text in texts if text not in common], "", parse)


def _encoders(texts: list[str]) -> str | dict[str, str]:
    common, each = _by_camera("--encoder", texts, str)
    if common and each:
        raise LatentpilotError("Give one --encoder for all cameras, or one for each as CAMERA=ENCODER.")
    return each or common


def _geometry(name: str, form: str, separator: str, about: str) -> Option:
    def setting(texts: list[str]) -> dict[str, Any]:
        common, each = _by_camera(f"--{name}", texts, partial(whole_numbers, f"--{name}", form, separator))
        return {key: value for key, value in {f"ae.{name}": common, f"ae.{name}s": each}.items() if value}

    return _encoder(f"--{name}", list[str], f"{about} {_BY_CAMERA}", metavar=form, setting=setting)


def _real_time(name: str, kind: type, about: str, default: Any = None, **more: Any) -> Option:
    """Any of these options turns real time on, so that no robot is copied by mistake."""
    option = Option(f"--{name.replace('_', '-')}", kind, about, default, panel="Real time", **more)
    return replace(option, setting=lambda value: {f"env.{name}": value, "env.realtime": True})


_env, _encoder, _common = (partial(Option, panel=panel) for panel in ("Env", "Encoder", "Common"))
_BY_CAMERA = "With several cameras, repeat it as CAMERA=VALUE."

ENV_ARGUMENT = partial(Argument, help="A Gymnasium id, module:id, or file.py:Class.", show_default=False)
Env = Annotated[str, ENV_ARGUMENT(metavar="ENV")]

ENV_ARG = _env(
    "--env-arg",
    list[str],
    "An argument for the env; repeatable.",
    metavar="KEY=VALUE",
    setting=partial(pairs, "--env-arg", prefix="env.args."),
)
TIME_LIMIT = _env("--max-episode-steps", int, "The env's time limit.", min=1, setting="env.max_episode_steps")
WORKERS = _env("--workers", int, "Env processes. Default: 2 to 8.", min=1, setting="workers")
_keys = partial(_env, metavar="KEY", parse=_names)
INPUTS = [
    _keys(
        "--observe", list[str], "Use only these inputs, info/NAME and render too; repeatable.", setting="env.observe"
    ),
    _keys("--ignore", list[str], "Leave an input out; repeatable.", setting="env.ignore"),
]
ENV = [ENV_ARG, TIME_LIMIT, WORKERS, *INPUTS]

_neutral, _change = partial(_floats, "--neutral", word="hold"), partial(_floats, "--max-change")
REAL_TIME = [
    _real_time("realtime", bool, "One env on the wall clock, never copied, paused or reseeded.", False),
    _real_time("hz", float, "Control steps a second.", metavar="N"),
    _real_time("neutral", str, "The action that stops the env, such as 0,0.", metavar="VALUES|hold", parse=_neutral),
    _real_time("max_change", str, "The most that the action may change in a step.", metavar="VALUES", parse=_change),
]

NEW_ENCODER = [
    _encoder("--latent-dim", int, "Numbers per frame. Default: 32.", min=1, setting="ae.latent_dim"),
    _encoder("--key", str, "Train for this camera only.", setting="ae.key"),
    _geometry("crop", "TOP,BOTTOM,LEFT,RIGHT", ",", "Pixels to remove from each edge."),
    _geometry("size", "HxW", "x", "Resize to this height and width."),
]

SEED = _common("--seed", int, "Seeds everything that is random.", 0, min=0, max=2**30)
DEVICE = _common("--device", str, "auto, cpu, cuda or cuda:N.", "auto")
CPU = replace(DEVICE, default="cpu")
_ANY = "Any setting, such as sac.gamma=0.99; repeatable."
SETTINGS = [
    _common("--config", Path, "A TOML file of settings.", metavar="FILE"),
    _common("--set", list[str], _ANY, metavar="KEY=VALUE", setting=partial(pairs, "--set")),
]
FORCE = _common("--force", bool, "Replace an earlier result.", False)
RESUME = _common("--resume", bool, "Carry on from the last checkpoint, with its settings.", False)
JSON = _common("--json", bool, "Print one JSON object.", False)
TRAINING = [SEED, DEVICE, *SETTINGS, FORCE, RESUME, JSON]
PLAYING = [SEED, CPU, *SETTINGS, FORCE, JSON]

MINUTES = Option("--minutes", float, "Wall-clock budget for the whole command.", same_as="agent.minutes")
STEPS = Option("--steps", int, "Budget in the env's own steps.", min=1, same_as="agent.steps")
DATASET = Option("--dataset", Path, "Use these frames instead of collecting.")
_FROZEN = f"A frozen encoder: ours, a .zip, a .pkl or hf:NAME. {_BY_CAMERA}"
ENCODER = Option("--encoder", list[str], _FROZEN, metavar="ENCODER", parse=_encoders)
FRAMES = Option("--frames", int, "Frames to record. Default: 5000, or the preset's.", min=1, setting="collect.frames")
_ALGOS = "sac, td3, ddpg, tqc, dqn, ppo, a2c or recurrent-ppo. Default: sac for continuous actions, else ppo."
_HER = "Relabel goals in hindsight, in an env with achieved and desired goals."
LEARNER = [
    Option("--algo", str, _ALGOS, setting="agent.algo"),
    Option("--her", bool, _HER, False, setting="agent.her"),
    Option("--demos", list[Path], "Start the replay from recorded actions and rewards; repeatable.", metavar="DATASET"),
]
VIDEO = Option("--video", Path, "Film the first evaluation episode, as .mp4.", metavar="FILE")
ADDRESS = Option("--address", str, "Spread the work over this Ray cluster: HOST:PORT or auto.", metavar="RAY")


def out(metavar: str, about: str, default: Any = ...) -> Option:
    return Option("--out", Path, about, default, metavar=metavar)
