"""`latentpilot train-agent --demos` with no env."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from ...ae.device import torch_threads
from ...ae.outside.standardise import standardise_on
from ...ae.store import Encoders, encoders_for, load_encoders
from ...ae.training.train import train_encoder
from ...data.dataset.reader import Dataset
from ...data.envs.actions import ActionMap
from ...data.envs.recipe import Recipe
from ...data.errors import LatentpilotError
from ...data.importers.opening import open_frames
from ...data.schema import Schema, Sensor
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import PathLike, as_paths
from ...data.system.folders import OutputFolder
from ...data.system.resources import usable_cores
from ..agent.agent import Interface
from ..agent.policy_input import PolicyInput, standardised
from ..agent.store import AGENT_FILES, save_policy, start_folder
from ..config.resolve import Overrides, resolve
from ..config.settings import Settings
from ..replay.recordings import camera_names, prefill, sensor_columns
from ..replay.replay import Replay, Source
from ..training import imitation

_MOST_CLASSES = 32


@dataclass(frozen=True)
class Imitation:
    """Errors are per action axis, on held-out frames: mean absolute in the env's units, or the share of wrong classes.

    `constant_error` is that of always taking the mean action, or the commonest one.
    """

    agent: Path
    action_error: list[float]
    constant_error: list[float]
    env_steps: int
    seconds: float
    interrupted: bool


@stop_gently()
def imitate(
    demos: PathLike | Sequence[PathLike],
    encoder: Encoders | None,
    out: PathLike,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> Imitation:
    """Make an agent that acts as the recorded driver did. With no `encoder`, one is trained on the recording first."""
    budget, output = Budget.of(None, minutes), OutputFolder(out, AGENT_FILES, force)
    with open_frames(*as_paths(demos)) as dataset, output:
        if "action" not in dataset.columns:
            raise LatentpilotError(f"{dataset} holds no actions, so there is nothing to imitate.")
        recipe = dataset.recipe or Recipe("")
        chosen = resolve(recipe.id, config, settings, recipe, imitation={"steps": steps})
        schema, actions = _schema(dataset, chosen.env), dataset.actions or _guess_actions(dataset)
        schema = standardised(schema, sensor_columns(dataset, schema))
        encoders = encoders_for(
            schema.cameras, encoder or _learn_to_see(dataset, chosen, budget, seed, device), str(dataset)
        )
        encoders = standardise_on(encoders, dataset, camera_names(dataset, schema))
        interface = Interface(chosen.env, schema, actions, chosen.agent.history, guessed_actions=not dataset.actions)
        inputs = PolicyInput(schema, encoders, actions.space, interface.history)
        # An episode's last action may need a row of its own.
        replay = Replay(len(dataset) + dataset.episodes, 0, actions.axes, inputs)
        with torch_threads(usable_cores()):
            prefill(replay, dataset, actions, chosen.env, Source.DEMONSTRATION, with_rewards=False, actions_alone=True)
        with torch_threads(1), torch.random.fork_rng([]):
            policy, errors = imitation.imitate(replay, actions, chosen.imitation, budget, seed)
        start_folder(output.path, interface, encoders, chosen, seed)
        save_policy(output.path, policy, 0)
    return Imitation(output.path, *errors, 0, budget.elapsed, stop_requested())


def _learn_to_see(dataset: Dataset, settings: Settings, budget: Budget, seed: int, device: str) -> Encoders:
    ae = settings.ae
    if not (ae.steps or ae.minutes):
        ae = replace(ae, minutes=min(1.0, 0.7 * budget.seconds_left / 60))
    with tempfile.TemporaryDirectory() as folder:
        return load_encoders(
            train_encoder(dataset, Path(folder, "e.safetensors"), ae, seed=seed, device=device).encoder
        )


def _schema(dataset: Dataset, recipe: Recipe) -> Schema:
    """What the recorded agent observed. Of other recordings the cameras, as their sensors may give the action away."""
    if (
        dataset.schema
        and dataset.recipe
        and (recipe.observe, recipe.ignore) == (dataset.recipe.observe, dataset.recipe.ignore)
    ):
        return dataset.schema
    offered = [*dataset.cameras, *(name.removeprefix("sensors/") for name in dataset.columns if "/" in name)]
    if unknown := [name for name in (*recipe.observe, *recipe.ignore) if name not in offered]:
        raise LatentpilotError(f'{dataset} has no input "{unknown[0]}". It offers {", ".join(offered)}.')
    kept = {key: spec for key, spec in dataset.cameras.items() if key not in recipe.ignore}
    cameras = {key: spec for key, spec in kept.items() if key in recipe.observe} or kept
    if not cameras:
        raise LatentpilotError(f"--ignore leaves no camera of {dataset}.")
    names = [name for name in recipe.observe if name not in dataset.cameras]
    sensors = {name: Sensor(dataset.column(f"sensors/{name}")[0].size) for name in names}
    return Schema(cameras, sensors, rendered=bool(dataset.schema and dataset.schema.rendered))


def _guess_actions(dataset: Dataset) -> ActionMap:
    """A lone whole number is a class. Anything else is continuous, within the range that was recorded."""
    taken = dataset.column("action")
    rows = taken.reshape(len(taken), -1)
    rows = rows[np.isfinite(rows).all(1)]
    if not len(rows):
        raise LatentpilotError(f"{dataset} holds no actions, so there is nothing to imitate.")
    low, high = tuple(rows.min(0).tolist()), tuple(rows.max(0).tolist())
    if taken.ndim == 1 and (rows % 1 == 0).all() and high[0] - low[0] < _MOST_CLASSES:
        return ActionMap("discrete", (), "int64", low, high)
    return ActionMap("box", taken.shape[1:], "float32", low, high)
