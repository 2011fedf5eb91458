"""How a function and a list of options become a command, which uses or refuses every option that it is given."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from inspect import Parameter, Signature, signature
from typing import Any

import typer
from typer.core import TyperCommand

from ..data.errors import LatentpilotError
from .output import Report, reporting


@dataclass(frozen=True)
class Option:
    """Its value, after `parse`, is a keyword of the command. A `default` of ... makes it required.

    With a `setting`, the value goes into the keyword `settings` instead: under that name, or as that function says.
    `same_as` is the setting that the library makes of the keyword.
    """

    flag: str
    kind: Any
    help: str
    default: Any = None
    _: KW_ONLY
    metavar: str | None = None
    panel: str | None = None
    min: int | None = None
    max: int | None = None
    parse: Callable[[Any], Any] = lambda value: value
    setting: str | Callable[[Any], dict[str, Any]] | None = None
    same_as: str | None = None
    keyword: str | None = None

    @property
    def name(self) -> str:
        return self.keyword or self.flag.removeprefix("--").replace("-", "_")

    def parameter(self) -> Parameter:
        about = {"help": self.help, "metavar": self.metavar, "rich_help_panel": self.panel}
        option = typer.Option(self.default, self.flag, min=self.min, max=self.max, **about)
        return Parameter(self.name, Parameter.KEYWORD_ONLY, default=option, annotation=self.kind)


class Settings(dict[str, Any]):
    """Dotted names to values. It remembers which option gave each, so that a refusal can name it."""

    def __init__(self) -> None:
        self._given: dict[str, tuple[str, Any]] = {}

    def add(self, flag: str, name: str, value: Any) -> None:
        for leaf, each in _leaves(name, value):
            self.check(flag, leaf, each)
            self._given.setdefault(leaf, (flag, each))
        both = isinstance(value, dict) and isinstance(self.get(name), dict)
        self[name] = self[name] | value if both else value

    def check(self, flag: str, name: str, value: Any) -> None:
        other, earlier = self._given.get(name, (flag, value))
        if earlier != value:
            raise LatentpilotError(f"{flag} makes {name} {value}, but {other} makes it {earlier}. Give one of them.")

    def refuse(self, why: str, *names: str) -> None:
        """Refuse these settings, and all in these tables."""
        for name, (flag, _) in self._given.items():
            if any(f"{name}.".startswith(f"{unused}.") for unused in names):
                option = f"--set {name}" if flag == "--set" else flag
                raise LatentpilotError(f"{option} would have no effect, as {why}. Leave it out.")

    def keep_to(self, *tables: str) -> None:
        others = {name.partition(".")[0] for name in self._given if "." in name} - set(tables)
        self.refuse(f"this command reads only the {' and '.join(tables)} settings", *others)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(f"{name}.{key}", each)
    else:
        yield name, list(value) if isinstance(value, tuple) else value


def _keywords(options: list[Option], values: dict[str, Any]) -> dict[str, Any]:
    """What was not given is left out, so that the library can tell it from a default, as a resumed run must."""
    keywords, settings = {}, Settings()
    given = [option for option in options if option.name in values and option.flag != "--json"]
    # `--set` comes first, so that the others are checked against it.
    for option in sorted(given, key=lambda option: option.flag != "--set"):
        value = option.parse(values[option.name])
        if option.setting is None:
            keywords[option.name] = value
            settings.check(option.flag, option.same_as or option.flag, value)
        else:
            for name, each in (option.setting(value) if callable(option.setting) else {option.setting: value}).items():
                settings.add(option.flag, name, each)
    settings.refuse("the env is named by ENV or --env", "env.id")
    if (settings.get("env.realtime") or "teleop" in keywords) and settings.get("workers") != 1:
        settings.refuse("a real env is never copied", "workers")
    return keywords | ({"settings": settings} if any(option.setting for option in options) else {})


def command(*groups: list[Option]) -> Callable[[Callable[..., Report | None]], Callable[..., None]]:
    """The function's positional parameters are Typer's arguments. It takes the options, bar `--json`, as keywords."""
    options = [option for group in groups for option in group]

    def declare(function: Callable[..., Report | None]) -> Callable[..., None]:
        arguments = [each for each in signature(function).parameters.values() if each.kind < each.KEYWORD_ONLY]

        def call(context: typer.Context, **values: Any) -> None:
            with reporting(values["json"]):
                keywords = _keywords(options, {name: values[name] for name in context.meta["given"]})
                report = function(*(values[argument.name] for argument in arguments), **keywords)
            if report:
                report.show(values["json"])

        # Typer reads a command's options from its signature.
        shown = [signature(call).parameters["context"], *arguments, *(option.parameter() for option in options)]
        call.__dict__["__signature__"], call.__doc__ = Signature(shown), function.__doc__
        return call

    return declare


class OnceOnly(TyperCommand):
    """Notes which options were given, and refuses a second value for one that takes one: Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        ctx.meta["given"] = list(values)
        with reporting("json" in values):
            for option in given:
                if given.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                    raise LatentpilotError(f"{option.opts[0]} was given more than once, but takes one value.")
        return super().parse_args(ctx, args)
