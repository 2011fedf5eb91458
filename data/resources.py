"""Checks that memory and disk will do, before the work starts."""

import shutil
from pathlib import Path

import psutil

from .cores import group_limits
from .errors import LatentpilotError


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def free_memory() -> int:
    """Bytes that this process can still take, within a container's limit and its own."""
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    for (limit,) in group_limits("memory.max") + group_limits("memory.limit_in_bytes"):
        free.append(int(limit) - process.memory_info().rss)
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(cap - process.memory_info().vms)
    return min(free)


def check_memory(needed: float, what: str, advice: str) -> None:
    if needed > (free := free_memory()):
        raise LatentpilotError(f"{what} needs {_size(needed)} of memory, and {_size(free)} is free. {advice}")


def check_disk(folder: Path, needed: float, what: str, advice: str) -> None:
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise LatentpilotError(f"{what} needs {_size(needed)} in {folder}, and {_size(free)} is free. {advice}")
