"""Sharing the machine out between env workers and the learner."""

import ctypes
import math
import os
import platform
from pathlib import Path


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
