"""Training on several ranks with a core each, beside one rank on one core, and what they learn.

python tests/loopback.py python -m bench.ranks [SECTION ...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import LIMIT, OURS, Contender, Timer
from bench.report import Report, ratio
from tests.loopback import require_loopback
from vecenv.machine import affinity

JOBS = {"native MiniGrid": ("--env=minigrid", "--native"), "Python MiniGrid": ("--env=minigrid",)}
SEEDS = (301, 302, 303, 304, 305)


def start(flags: Sequence[str], cores: Sequence[int], folder: Path) -> subprocess.Popen[bytes]:
    """A rank for each of these cores."""
    require_loopback()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={len(cores)}"] if len(cores) > 1 else []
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


def endless(flags: Sequence[str], *groups: Sequence[int]) -> Timer:
    """A run on each group of cores. Their rates add up."""
    folders = [Path(f"run-{number}") for number in range(len(groups))]
    jobs = list(map(partial(start, [*flags, f"--total-timesteps={10**10}"]), groups, folders))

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


def speed(report: Report, args: Namespace) -> None:
    cores = sorted(affinity())
    for name, flags in JOBS.items():
        contenders = [Contender(OURS, "1 rank", partial(endless, flags, cores[:1]))]
        for count in args.ranks:
            apart = ([core] for core in cores[:count])
            contenders += [
                Contender(OURS, f"{count} ranks", partial(endless, flags, cores[:count])),
                Contender(LIMIT, f"{count} separate runs", partial(endless, flags, *apart)),
            ]
        one, *more = report.add(name, race(contenders, args.seconds, args.repeats))
        for count, joined, separate in zip(args.ranks, more[::2], more[1::2], strict=True):
            least = 1.7 if count == 2 else 0
            report.aim(f"{name}: {count} ranks over one", ratio(joined, one), at_least=least)
            report.aim(f"{name}: {count} separate runs over one", ratio(separate, one))


def learning(report: Report, args: Namespace) -> None:
    for name, flags in JOBS.items():
        returns = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                if start([*flags, f"--seed={seed}"], sorted(affinity())[:2], Path(folder)).wait():
                    raise SystemExit(f"{name} failed on seed {seed}")
                returns.append(last_update(Path(folder))["episode_return"])
        print(f"\n{name}: {statistics.fmean(returns):.3f}, from", *(f"{x:.3f}" for x in returns))
        report.aim(f"{name}: the least return of two ranks", min(returns), at_least=0.93)


if __name__ == "__main__":
    parser = options(__doc__, seconds=0.8, repeats=21)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    run_sections("ranks", parser, speed, learning)
