"""The machine's cores, memory and disk, within a container's limits."""

import ctypes
import math
import os
import platform
import shutil
from pathlib import Path

import psutil

from ..errors import LatentpilotError


def group_limits(name: str, root: Path = Path("/")) -> list[list[str]]:
    """The words of a limit's file in this process's control group and each one above it, where it sets a limit."""
    own, top = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    lines = own.read_text().splitlines() if own.exists() else []
    groups = {group for line in lines for group in (Path(line.split(":", 2)[2]), *Path(line.split(":", 2)[2]).parents)}
    # Version 1 has a folder for each controller.
    files = [top / under / group.relative_to("/") / name for group in groups for under in ("", name.partition(".")[0])]
    found = (file.read_text().split() for file in files if file.is_file())
    return [words for words in found if words and words[0].isdecimal()]


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may keep busy, under its affinity mask and a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    period = group_limits("cpu.cfs_period_us", root)
    quotas = group_limits("cpu.max", root) + [words + period[0] for words in group_limits("cpu.cfs_quota_us", root)]
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas)])


def default_workers() -> int:
    """More workers than a small machine has cores, so that a slow reset leaves none of them idle."""
    return min(8, max(4, usable_cores() - 1))


def exploring_workers() -> int:
    """Workers that only explore never wait for each other, so more than one to a core would just spoil its cache."""
    return min(8, max(2, usable_cores()))


def keep_freed_memory() -> None:
    """Stop glibc from returning each large buffer to the system, only to fault it in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)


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
