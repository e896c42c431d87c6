"""The C ports beside EnvPool's, each at several sizes.

python -m bench.native
"""

from argparse import Namespace
from dataclasses import replace

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import ENVPOOL, OURS, envpool, ours
from bench.report import Report, best, ratio
from bench.workloads import WORKLOADS, Workload

LEVELS = ("KeyCorridorS3R3", "MultiRoom-N6", "Dynamic-Obstacles-8x8")
BABYAI_LEVELS = ("GoToLocal", "PutNextLocal", "BossLevel")


def _race(report: Report, args: Namespace, work: Workload) -> None:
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
    _race(report, args, WORKLOADS["MiniGrid"])


def levels(report: Report, args: Namespace) -> None:
    """Those that cost most to build, or that draw numbers at every step."""
    for name in (f"MiniGrid-{level}-v0" for level in LEVELS):
        _race(report, args, Workload(name, envpool=(name, {})))


def babyai(report: Report, args: Namespace) -> None:
    for name in (f"BabyAI-{level}-v0" for level in BABYAI_LEVELS):
        _race(report, args, Workload(name, envpool=(name, {})))


def cartpole(report: Report, args: Namespace) -> None:
    _race(report, args, WORKLOADS["CartPole"])


if __name__ == "__main__":
    run_sections(
        "native", options(__doc__, seconds=0.2, repeats=9), minigrid, levels, babyai, cartpole
    )
