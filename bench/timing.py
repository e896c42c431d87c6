"""How every figure in bench/ is taken: short interleaved runs, of which the median counts."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from vecenv.machine import usable_cores


class Rate(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({self.low:,.0f} to {self.high:,.0f})"


def interleaved(
    runners: Mapping[str, Callable[[], int]], seconds: float, repeats: int
) -> dict[str, Rate]:
    """Steps a second of each runner, a call of which returns the real env steps that it made."""
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeats + 1):
        for name, run in runners.items():
            steps, started = 0, time.perf_counter()
            while (took := time.perf_counter() - started) < seconds:
                steps += run()
            rates[name].append(steps / took)
    # The first round only warms up.
    return {
        name: Rate(statistics.median(r[1:]), min(r[1:]), max(r[1:])) for name, r in rates.items()
    }


def machine(*packages: str) -> str:
    """The hardware and versions to print beside a figure."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = next(names, platform.machine())
    return f"{cpu}, {usable_cores()} cores, Python {platform.python_version()}, {versions}"
