"""Training on several ranks with a core each, beside one rank on one core, and what they learn.

python tests/loopback.py python -m bench.ranks [SECTION ...]
"""

import statistics
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import LIMIT, OURS, Contender
from bench.endless import endless, last_update, start
from bench.report import Report, ratio
from tests.loopback import require_loopback
from vecenv.machine import affinity

JOBS = {"native MiniGrid": ("--env=minigrid", "--native"), "Python MiniGrid": ("--env=minigrid",)}
SEEDS = (301, 302, 303, 304, 305)


def launcher(cores: Sequence[int]) -> list[str]:
    """A rank for each of these cores."""
    require_loopback()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*torchrun, f"--nproc-per-node={len(cores)}"] if len(cores) > 1 else []


def speed(report: Report, args: Namespace) -> None:
    cores = sorted(affinity())
    for name, flags in JOBS.items():
        contenders = [Contender(OURS, "1 rank", partial(endless, flags, cores[:1]))]
        for count in args.ranks:
            apart = ([core] for core in cores[:count])
            contenders += [
                Contender(
                    OURS,
                    f"{count} ranks",
                    partial(endless, flags, cores[:count], launcher=launcher(cores[:count])),
                ),
                Contender(LIMIT, f"{count} separate runs", partial(endless, flags, *apart)),
            ]
        one, *more = report.add(name, race(contenders, args.seconds, args.repeats))
        for count, joined, separate in zip(args.ranks, more[::2], more[1::2], strict=True):
            least = 1.7 if count == 2 else 0
            report.aim(f"{name}: {count} ranks over one", ratio(joined, one), at_least=least)
            report.aim(f"{name}: {count} separate runs over one", ratio(separate, one))


def learning(report: Report, args: Namespace) -> None:
    cores = sorted(affinity())[:2]
    for name, flags in JOBS.items():
        returns = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                if start([*flags, f"--seed={seed}"], cores, Path(folder), launcher(cores)).wait():
                    raise SystemExit(f"{name} failed on seed {seed}")
                returns.append(last_update(Path(folder))["episode_return"])
        print(f"\n{name}: {statistics.fmean(returns):.3f}, from", *(f"{x:.3f}" for x in returns))
        report.aim(f"{name}: the least return of two ranks", min(returns), at_least=0.93)


if __name__ == "__main__":
    parser = options(__doc__, seconds=0.8, repeats=21)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    run_sections("ranks", parser, speed, learning)
