"""The `doctor` command."""

from typing import Annotated

from typer import Exit, Option

from .. import control
from . import options as o
from .output import finish, reporting


def doctor(
    env: o.Env,
    encoder: o.Encoders = None,
    env_args: o.EnvArgs = None,
    max_episode_steps: o.MaxEpisodeSteps = None,
    realtime: o.Realtime = False,
    hz: o.Hz = None,
    neutral: o.Neutral = None,
    max_change: o.MaxChange = None,
    workers: Annotated[
        int | None, Option(min=1, help="Copies to start; one is played. Default: 1.", rich_help_panel="Env")
    ] = None,
    observe: o.Observe = None,
    ignore: o.Ignore = None,
    seed: o.Seed = 0,
    device: o.Device = "cpu",
    config: o.Config = None,
    sets: o.Sets = None,
    as_json: o.Json = False,
) -> None:
    """Try an env for a few seconds, and name each fault with its fix. Exits with 1 if there is one.

    With --encoder, it also checks that live frames fit that encoder.
    """
    with reporting(as_json):
        settings = o.settings(
            sets,
            env_args=env_args,
            max_episode_steps=max_episode_steps,
            workers=workers,
            observe=observe,
            ignore=ignore,
        )
        settings |= o.real_time(realtime, hz, neutral, max_change)
        result = control.doctor(env, o.encoders(encoder), seed=seed, device=device, config=config, settings=settings)
    lines = [f"Fault ({fault.kind}): {fault.problem}\n  Fix: {fault.fix}" for fault in result.faults]
    lines = lines or [f"No faults found in {result.env_steps:,} env steps."]
    finish(result, as_json, [*lines, *(f"Note: {note}" for note in result.notes)])
    if result.faults:
        raise Exit(1)
