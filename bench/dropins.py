"""Each drop-in, with its defaults, beside the classes that it stands in for.

python -m bench.dropins
"""

from argparse import Namespace

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import drop_ins, peer_settings
from bench.report import Report, ratio
from bench.workloads import WORKLOADS
from vecenv.machine import usable_cores

# The class with processes, which the target is about, and then the one without.
REPLACES = {
    "GymnasiumVectorEnv": ("AsyncVectorEnv", "SyncVectorEnv"),
    "SB3VecEnv": ("SubprocVecEnv", "DummyVecEnv"),
}


def _race(report: Report, args: Namespace, name: str, at_least: float) -> None:
    work = WORKLOADS[name]
    peers = [c for c in peer_settings(work, 48, usable_cores()) if c.family in ("Gymnasium", "SB3")]
    scores = report.add(name, race([*drop_ins(work, 48), *peers], args.seconds, args.repeats))
    by_class = {score.setting: score for score in scores}
    for mine, theirs in REPLACES.items():
        for other, least in zip(theirs, (at_least, 1), strict=True):
            found = ratio(by_class[mine], by_class[other])
            report.aim(f"{name}: {mine} over {other}", found, at_least=least)


def cartpole(report: Report, args: Namespace) -> None:
    _race(report, args, "CartPole", at_least=8)


def minigrid(report: Report, args: Namespace) -> None:
    _race(report, args, "MiniGrid", at_least=1.8)


if __name__ == "__main__":
    run_sections("dropins", options(__doc__, seconds=0.2, repeats=21), cartpole, minigrid)
