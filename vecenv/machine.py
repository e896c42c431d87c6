"""What this process has: its cores and memory, container limits included, and its streams."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SHARERS = ContextVar("sharers", default=1)


def affinity() -> frozenset[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


@contextlib.contextmanager
def sharing_cores(processes: int) -> Iterator[None]:
    """Meanwhile, `usable_cores` is the share of one of this many processes."""
    token = _SHARERS.set(processes)
    try:
        yield
    finally:
        _SHARERS.reset(token)


def usable_cores() -> int:
    cores = len(affinity())
    for group in _cgroups("cpu"):
        limit = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(limit) == 2:
            quota, period = limit
            cores = min(cores, math.ceil(quota / period))
    return max(1, cores // _SHARERS.get())


def usable_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def reserve_standard_streams() -> None:
    """Put /dev/null on any of descriptors 0 to 2 that is closed.

    The next file to be opened would take its place, and receive whatever is printed.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _cgroups(controller: str) -> list[Path]:
    return _cgroups_in(_CGROUPS, _read(_MEMBERSHIP), controller)


@functools.cache
def _cgroups_in(mount: Path, membership: str, controller: str) -> list[Path]:
    """This process's cgroups, of version 1 and 2, and all above them: any may set the limit."""
    groups = [mount, mount / controller]
    for line in membership.splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = mount / controller if controllers else mount  # version 2 lists no controllers
            own = Path(path.lstrip("/"))
            groups += [root / folder for folder in (own, *own.parents)]
    return list(dict.fromkeys(groups))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files; "max" and -1, which mean no limit, are left out."""
    return [
        int(word) for name in names for word in _read(f"{group}/{name}").split() if word.isdigit()
    ]


def _read(path: Path | str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
