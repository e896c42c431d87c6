"""The C ports beside EnvPool's, each at several sizes.

python -m bench.native
"""

from argparse import Namespace
from dataclasses import replace

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import ENVPOOL, OURS, envpool, ours
from bench.report import Report, best, ratio
from bench.workloads import WORKLOADS


def _race(report: Report, args: Namespace, workload: str) -> None:
    work = WORKLOADS[workload]
    assert work.envpool
    name, contenders = work.envpool[0], []
    for count in (48, 1024, 4096):
        for split in ({"backend": "serial", "num_workers": 1}, {}, {"batch_size": count // 2}):
            mine = ours(replace(work, factory=name), count, native=True, **split)
            setting = " ".join(f"{key}={value}" for key, value in split.items())
            contenders.append(mine._replace(setting=f"{count} envs {setting}"))
        contenders += [envpool(work, count, batch) for batch in (count, count // 2)]
    scores = report.add(name, race(contenders, args.seconds, args.repeats))
    found = ratio(best(scores, OURS), best(scores, ENVPOOL))
    report.aim(f"{name}: native over EnvPool's best", found, at_least=20)


def minigrid(report: Report, args: Namespace) -> None:
    """With the mission, which EnvPool gives too."""
    _race(report, args, "MiniGrid")


def cartpole(report: Report, args: Namespace) -> None:
    _race(report, args, "CartPole")


if __name__ == "__main__":
    run_sections("native", options(__doc__, seconds=0.2, repeats=9), minigrid, cartpole)
