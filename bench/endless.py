"""Training commands on chosen cores, whose rate is read from their logs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench.contenders import Timer


def start(
    flags: Sequence[str], cores: Sequence[int], folder: Path, launcher: Sequence[str]
) -> subprocess.Popen[bytes]:
    """`launcher` is any arguments of Python that come before the command's own."""
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "vecenv", *flags, "--device=cpu", f"--run-dir={folder}"],
        stdout=subprocess.DEVNULL,
        preexec_fn=partial(os.sched_setaffinity, 0, cores),
    )


def last_update(folder: Path) -> dict[str, float]:
    """Its metrics, or none before the first."""
    if not (path := folder / "metrics.jsonl").exists():
        return {}
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        *lines, _ = file.read().split(b"\n")
    return json.loads(lines[-1]) if lines else {}


def endless(flags: Sequence[str], *groups: Sequence[int], launcher: Sequence[str] = ()) -> Timer:
    """A run on each group of cores. Their rates add up."""
    folders = [Path(f"run-{number}") for number in range(len(groups))]
    flags = [*flags, f"--total-timesteps={10**10}"]
    jobs = [start(flags, *place, launcher) for place in zip(groups, folders, strict=True)]

    def after(updates: list[dict[str, float]]) -> list[dict[str, float]]:
        while any(map(dict.__eq__, latest := list(map(last_update, folders)), updates)):
            if any(job.poll() is not None for job in jobs):
                raise RuntimeError("a run has ended")
            time.sleep(0.02)
        return latest

    def run(seconds: float) -> float:
        first = after(after(list(map(last_update, folders))))  # past the one that was suspended
        time.sleep(seconds)
        pairs = zip(first, after(first), strict=True)
        return sum((b["step"] - a["step"]) / (b["seconds"] - a["seconds"]) for a, b in pairs)

    return run
