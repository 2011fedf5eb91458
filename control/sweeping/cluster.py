"""Ray: on this machine, or on a cluster that the user has started."""

import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...data.errors import LatentpilotError, import_extra
from ...data.system.files import make_folder
from ...data.system.resources import usable_cores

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


def start_on(node: Node, cpus: int, function: Callable[..., Any], *arguments: Any) -> Any:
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
        for node, task in [(node, start_on(node, 0, _sees, token.name)) for node in nodes()]:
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
