"""What memory costs: each recurrent core beside the LSTM, and long segments beside short ones.

python -m bench.memory [SECTION ...]
"""

from argparse import Namespace
from functools import partial
from typing import Any

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import OURS, Contender
from bench.cores import as_flags
from bench.endless import endless
from bench.report import Report, ratio
from bench.trainers import Shape
from vecenv.config.names import BUILT_IN_CORES
from vecenv.machine import affinity, usable_cores

SHORT, LONG = 32, 1024
SEGMENTS_PER_CORE = 4  # of the long ones, in a minibatch


def _contender(name: str, settings: dict[str, Any]) -> Contender:
    cores = sorted(affinity())[: usable_cores()]
    return Contender(OURS, name, partial(endless, as_flags(settings), cores), threads=len(cores))


def cores(report: Report, args: Namespace) -> None:
    for width in (64, 128, 256):
        settings = Shape(256, 16, 1024, 1, width).settings
        contenders = [_contender(core, settings | {"core": core}) for core in BUILT_IN_CORES]
        lstm, *others = report.add(f"width {width}", race(contenders, args.seconds, args.repeats))
        for score in others:
            name = f"width {width}: {score.setting} over lstm"
            report.aim(name, ratio(score, lstm), at_least=1)


def segments(report: Report, args: Namespace) -> None:
    """Both runs have the same envs, batch and minibatch. Only the gradient's reach differs."""
    minibatch = SEGMENTS_PER_CORE * usable_cores() * LONG
    envs = 4 * minibatch // LONG
    for core in BUILT_IN_CORES:
        for width in (64, 128, 256):
            alike = {"core": core, "batch_size": envs * LONG}
            contenders = [
                _contender(
                    f"{steps} steps", Shape(envs, steps, minibatch, 4, width).settings | alike
                )
                for steps in (SHORT, LONG)
            ]
            title = f"{core} {width}"
            short, long = report.add(title, race(contenders, args.seconds, args.repeats))
            name = f"{title}: a sample's time at {LONG} steps over that at {SHORT}"
            report.aim(name, ratio(short, long), at_most=1.3)


if __name__ == "__main__":
    run_sections("memory", options(__doc__, seconds=0.5, repeats=7), cores, segments)
