"""Ray, on this machine or on the user's cluster, and recording on all of its nodes into one folder."""

import itertools
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.dataset.reader import Dataset, is_dataset
from ...data.dataset.record import Tally, fill
from ...data.envs.pool import EnvPool
from ...data.errors import LatentpilotError, import_extra
from ...data.system.budget import Budget, stop_gently, stop_requested
from ...data.system.files import PathLike, make_folder
from ...data.system.progress import Progress, say
from ...data.system.resources import exploring_workers, usable_cores
from ..config.settings import Settings

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Results are ours to write, and a trial that fails has no score.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    # Tune would keep Ctrl-C to itself, and return as if every run had ended.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
# Only small messages pass through Ray, which would otherwise claim a third of the memory.
_PRIVATE = {"object_store_memory": 100 << 20, "include_dashboard": False}
_KNOCK_SECONDS = 5
_MOST_ROUNDS = 4
_QUIET = {"log_to_driver": False, "logging_level": logging.CRITICAL}


class Node(NamedTuple):
    id: str
    name: str
    cpus: int
    gpus: int


def need(module: str) -> Any:
    return import_extra(module, "sweep", "A sweep or a cluster")


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`. With none, use the caller's Ray, or else start a private one."""
    # It imports asyncio, which `collect` on one machine need not wait for.
    from unittest.mock import patch

    # Ray and Optuna take their switches only from the whole process, so each is put back at the end.
    with patch.dict(os.environ, _SWITCHES), ExitStack() as stack:
        ray = need("ray")
        for logger in map(logging.getLogger, ("ray", "optuna")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if address:
                _join(address)
            else:
                # These keep Ray's processes, and this one, on loopback under Linux too.
                os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
                # Neither is needed or has a switch, and the first asks the cloud metadata address where it runs.
                with patch("ray._private.node.Node.start_api_server"), patch("ray._private.node.Node.start_monitor"):
                    ray.init("local", num_cpus=usable_cores(), **_PRIVATE, **_QUIET)
        yield


def _join(address: str) -> None:
    """Ray itself would keep trying a mistyped address, or that of a cluster that has died, for many minutes."""
    try:
        if address == "auto":
            services = need("ray._private.services")
            if not (os.environ.get("RAY_ADDRESS") or services.find_gcs_addresses()):
                raise ConnectionError("no node runs on this machine. Start one with ray start.")
            address = services.get_ray_address_from_environment(address, None)
        host, _, port = address.rpartition(":")
        if host and "://" not in host:
            socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
        need("ray").init(address, **_QUIET)
    except (OSError, ValueError) as error:
        raise LatentpilotError(f"No Ray cluster answers at {address}: {error}") from error


def nodes() -> list[Node]:
    """Those that are alive, and offer a CPU."""
    found = [
        Node(node["NodeID"], node["NodeManagerHostname"], *(int(node["Resources"].get(x, 0)) for x in ("CPU", "GPU")))
        for node in need("ray").nodes()
        if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
    ]
    if not found:
        raise LatentpilotError("No node of the Ray cluster offers a CPU. Add one with ray start --address.")
    return found


def _start_on(node: Node, cpus: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """A Ray task that runs there or nowhere, and only once."""
    place = need("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy(node.id, soft=False)
    return need("ray").remote(num_cpus=cpus, max_retries=0, scheduling_strategy=place)(function).remote(*arguments)


def work_in(folder: str) -> None:
    """Take the command's working folder, so that an env's file is found as it was named. A Gymnasium id needs none."""
    with suppress(OSError):
        os.chdir(folder)


def check_shared(folder: Path) -> None:
    """Refuse at once if a node would write its results where nobody finds them."""
    ray = need("ray")
    make_folder(folder)
    with tempfile.NamedTemporaryFile(prefix=".", dir=folder.resolve()) as token:
        for node, task in [(node, _start_on(node, 0, _sees, token.name)) for node in nodes()]:
            try:
                found = ray.get(task)
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                raise LatentpilotError(f"The node {node.name} cannot run latentpilot: {reason}") from error
            if not found:
                raise LatentpilotError(
                    f"The node {node.name} does not see {folder.resolve()}. --out must be on storage that every node "
                    "has at the same path."
                )


def _sees(path: str) -> bool:
    """Unlike `os.path.exists` itself, this makes the node import latentpilot."""
    return os.path.exists(path)


def fill_from_nodes(
    settings: Settings, agent: PathLike | None, device: str, folder: Path, budget: Budget, seed: int
) -> Tally:
    """Nodes record shares in step with their CPUs. What a lost one had not committed is shared out again."""
    check_shared(folder)
    before, reported, numbers = _held(folder), np.zeros(3, int), itertools.count(1)
    frames = episodes = 0
    for _ in range(_MOST_ROUNDS):
        alive = nodes()
        ends = np.cumsum([node.cpus for node in alive]) * (int(budget.steps) - frames) // sum(n.cpus for n in alive)
        common = settings, agent, device, os.getcwd(), folder.resolve()
        tasks = [
            # The seeds' low bits are the user's, and the middle ones tell appended recordings apart.
            _start_on(node, node.cpus, _collect, *common, share, seed + (next(numbers) << 80))
            for node, share in zip(alive, np.diff(ends, prepend=0).tolist(), strict=True)
            if share
        ]
        reported += _gather(tasks)
        frames, episodes = (_held(folder) - before).tolist()
        if frames >= budget.steps or stop_requested():
            return Tally(frames, episodes, int(reported[2] + (frames - reported[0]) * settings.env.repeat))
        say(f"A collector was lost. The other nodes record its last {int(budget.steps) - frames:,} frames.")
    raise LatentpilotError(f"Collectors keep being lost. {folder} has gained {frames:,} frames; --append carries on.")


def _held(folder: Path) -> Any:
    dataset = Dataset(folder) if is_dataset(folder) else None
    return np.array([len(dataset), dataset.episodes] if dataset else [0, 0])


def _gather(tasks: list[Any]) -> Any:
    """The sum of the tallies that came back. Ctrl-C or an env's error stops every collector."""
    ray, total, count = need("ray"), np.zeros(3, int), len(tasks)
    failure, cancelled = None, False
    with Progress("collect") as progress:
        while tasks:
            if (stop_requested() or failure) and not cancelled:
                cancelled = True
                for task in tasks:
                    ray.cancel(task)
            ended, tasks = ray.wait(tasks, timeout=0.5)
            try:
                total += ray.get(ended[0]) if ended else 0
            except ray.exceptions.RayTaskError as error:
                failure = failure or (None if cancelled else error.cause)
            except ray.exceptions.RayError:
                pass
            progress.update(1 - len(tasks) / count, f"{count - len(tasks)} of {count} collectors have finished")
    if failure:
        raise failure
    return total


def _collect(
    settings: Settings, agent: PathLike | None, device: str, cwd: str, folder: Path, frames: int, seed: int
) -> Tally:
    work_in(cwd)
    with stop_gently(), EnvPool(settings.env, settings.workers or exploring_workers()) as pool:
        if agent is None:
            return fill(pool, folder, Budget(frames), seed)
        from ..agent.store import load_agent

        return fill(pool, folder, Budget(frames), seed, load_agent(agent, device).pilots(pool))
