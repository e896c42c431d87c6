"""JitEnvs beside the C port of CartPole, and beside their own Python forms.

python -m bench.jit [SECTION ...]
"""

import os
import tempfile
from argparse import Namespace
from functools import partial

from bench.arena import ROOT, Score, race
from bench.command import options, run_sections
from bench.commands import one_update
from bench.contenders import OURS, Contender, ours
from bench.cores import as_flags
from bench.endless import endless
from bench.report import Report, ratio
from bench.trainers import Shape
from bench.workloads import Workload
from vecenv.machine import affinity, usable_cores

AGENTS = {"CartPole": 1, "Maze": 1, "Forage": 4}
ENVS = 1024
ONE_CORE = {"backend": "serial", "num_workers": 1}
JIT_CARTPOLE = "examples.jit_envs:CartPole"


def stepping(report: Report, args: Namespace) -> None:
    """On one core, with the episodes' infos. A race counts envs' steps, and the targets agents'."""
    contenders = [
        ours(Workload("CartPole-v1"), ENVS, native=True, **ONE_CORE)._replace(setting="C")
    ]
    contenders.append(
        ours(Workload("CartPole-v1"), ENVS, **ONE_CORE)._replace(setting="Gymnasium's")
    )
    for name in AGENTS:
        for form in (name, f"{name}.as_python"):
            contender = ours(Workload(f"examples.jit_envs:{form}"), ENVS, **ONE_CORE)
            contenders.append(contender._replace(setting=form))
    port, original, *forms = report.add("stepping", race(contenders, args.seconds, args.repeats))
    for (name, agents), compiled, python in zip(
        AGENTS.items(), forms[::2], forms[1::2], strict=True
    ):
        least = 0.5 if name == "CartPole" else 0.1
        report.aim(f"{name} over the C CartPole", agents * ratio(compiled, port), at_least=least)
        report.aim(f"{name} over its Python form", ratio(compiled, python))
    report.aim("CartPole over Gymnasium's", ratio(forms[0], original))


def training(report: Report, args: Namespace) -> None:
    cores = sorted(affinity())[: usable_cores()]
    for name, lstm in (("no memory", False), ("LSTM", True)):
        settings = Shape(256, 16, 1024, 1, lstm=lstm).settings
        both = {"C": settings, "JitEnv": settings | {"env": JIT_CARTPOLE}}
        contenders = [
            Contender(OURS, label, partial(endless, as_flags(own), cores), threads=len(cores))
            for label, own in both.items()
        ]
        port, jit = report.add(name, race(contenders, 5 * args.seconds, args.repeats))
        report.aim(f"training, {name}: JitEnv over C", ratio(jit, port), at_least=0.85)


def start_up(report: Report, args: Namespace) -> None:
    """The seconds of a whole command that makes one update."""
    runs = {
        ("--env", "CartPole-v1", "--native"): Score(OURS, "C"),
        ("--env", JIT_CARTPOLE): Score(OURS, "JitEnv"),
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VECENV_CACHE_DIR"] = cache
        first = one_update(ROOT, ("--env", JIT_CARTPOLE))
        for _ in range(args.repeats):
            for flags, score in runs.items():
                score.rates.append(one_update(ROOT, flags))
        del os.environ["VECENV_CACHE_DIR"]
    port, jit = runs.values()
    report.aim("seconds that a first start adds", first - port.median)
    report.aim("seconds that a later start adds", max(0, jit.median - port.median), at_most=1.5)


if __name__ == "__main__":
    run_sections("jit", options(__doc__, seconds=0.2, repeats=9), stepping, training, start_up)
