"""Sharing the machine out between env workers and the learner."""

import ctypes
import math
import os
import platform
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may keep busy, under its affinity mask and a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def default_workers() -> int:
    """More workers than a small machine has cores, so that a slow reset leaves none of them idle."""
    return min(8, max(4, usable_cores() - 1))


def keep_freed_memory() -> None:
    """Stop glibc from returning each large buffer to the system, only to fault it in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)
