"""How many cores and how much memory this process may use, container limits included."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers(
        "cpu/cpu.cfs_period_us"
    )
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def usable_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")])


def _numbers(name: str) -> list[int]:
    """The positive numbers in a cgroup file; "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
