"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import control
from . import options as o
from .output import NO_DRIFT, finish, reporting


def export(
    agent: Annotated[str, Argument(metavar="AGENT", help="An agent's folder, or an encoder to export alone.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    env: Annotated[str | None, Option(help="Check in this env. Default: the agent's, unless it is your code.")] = None,
    dataset: Annotated[Path | None, Option(help="Check on this dataset or recording.")] = None,
    hz: Annotated[float | None, Option(help="Control steps a second, for the metadata. Default: the env's.")] = None,
    env_args: o.EnvArgs = None,
    seed: o.Seed = 0,
    config: o.Config = None,
    sets: o.Sets = None,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Write one ONNX file from raw frames to the env's actions, and check that it acts as the agent does."""
    with reporting(as_json):
        settings = o.settings(sets, env_args=env_args)
        result = control.export(
            agent, out, env=env, dataset=dataset, hz=hz, seed=seed, force=force, config=config, settings=settings
        )
    alone = result.max_action_error is None
    what, error = ("Latents", result.max_latent_error) if alone else ("Actions", result.max_action_error)
    lines = [
        f"{what} agree within {error:.1e} over {result.checked_steps:,} steps of {' and '.join(result.checked_on)}."
    ]
    if not result.has_drift:
        lines.append(NO_DRIFT)
    if not alone and result.control_hz is None:
        lines.append("The control rate is not known. --hz notes it in the file.")
    finish(result, as_json, lines)
