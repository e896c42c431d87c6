"""The trainer's speed on native envs: beside its peers' and release 2's, and as its batch grows.

python -m bench.learners [SECTION ...]
"""

import importlib
import os
import resource
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench import rltools_peer, trainers
from bench.arena import race
from bench.command import add_jax_option, options, run_sections
from bench.compare import build
from bench.contenders import OURS, Contender, Timer
from bench.report import Report, best, ratio
from bench.trainers import PUFFERLIB, Shape
from vecenv.machine import affinity, usable_cores

SHAPES = (
    Shape(256, 16, 1024, 1),
    Shape(256, 16, 1024, 1, lstm=False),
    Shape(16, 32, 256, 4),
    Shape(105, 23, 483, 2, width=53),
)
RELEASE_2 = "dedebcd"
PENDULUM: dict[str, Any] = {
    "env": "Pendulum-v1",
    "native": True,
    "device": "cpu",
    "total_timesteps": rltools_peer.STEPS,
    "num_envs": 4,
    "segment_length": 1024,
    "minibatch_size": 256,
    "update_epochs": 2,
    "gamma": 0.9,
    "ent_coef": 0.0,
    "hidden_size": 64,
    "lstm_layers": 0,
}
PENDULUM_SEEDS = (201, 202, 203)


def peers(report: Report, args: Namespace) -> None:
    cores = usable_cores()
    if not args.jax.exists():
        raise SystemExit(f"there is no {args.jax}: run `make bench`, or give --jax")
    for shape in SHAPES:
        contenders = [
            trainers.ours(shape.settings, cores, "compiled"),
            trainers.ours(shape.settings | {"compiled": False}, cores, "--no-compiled"),
            trainers.jax(shape, cores, args.jax.absolute()),
            *(trainers.pufferlib(shape, threads) for threads in {1, cores}),
        ]
        scores = report.add(str(shape), race(contenders, args.seconds, args.repeats))
        compiled, _, jax, *_ = scores
        print(f"  {compiled.median * shape.flops / 1e9:.0f} GFLOPS, acting and learning")
        report.aim(f"{shape}: over JAX", ratio(compiled, jax), at_least=3)
        report.aim(f"{shape}: over PufferLib", ratio(compiled, best(scores, PUFFERLIB)), at_least=3)
    alone = [trainers.matrix_products(library, cores) for library in ("NumPy", "torch")]
    report.add("GFLOPS of matrix products alone", race(alone, args.seconds, args.repeats))


def pendulum_seconds(seed: int) -> tuple[float, Any]:
    """The training time of a run in RLtools' shape, logging included, and its agent."""
    from vecenv.train import train

    log: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        result = train(**PENDULUM, seed=seed, run_dir=folder, quiet=True, on_update=log.append)
    return log[-1]["seconds"], result.agent


def pendulum_on(cores: Sequence[int]) -> Timer:
    os.sched_setaffinity(0, cores)
    return lambda _: rltools_peer.STEPS / pendulum_seconds(seed=1)[0]


def rltools(report: Report, args: Namespace) -> None:
    """Each run is a whole training, without its start-up. RLtools has one thread."""
    from vecenv.train import evaluate

    program, cores = rltools_peer.build(args.out), sorted(affinity())

    def theirs() -> Timer:
        return lambda _: rltools_peer.STEPS / rltools_peer.run(program, seed=1)[0]

    contenders = [
        Contender(OURS, "1 core", partial(pendulum_on, cores[:1])),
        Contender(OURS, "2 cores", partial(pendulum_on, cores[:2]), threads=2),
        Contender("RLtools", "OpenBLAS", theirs),
    ]
    one, two, peer = report.add("Pendulum in RLtools' shape", race(contenders, 0, args.repeats))
    report.aim("Pendulum: 1 core over RLtools", ratio(one, peer), at_least=1)
    report.aim("Pendulum: 2 cores over RLtools", ratio(two, peer), at_least=1.4)
    for seed in PENDULUM_SEEDS:
        ours = evaluate(pendulum_seconds(seed)[1], deterministic=True).mean_return
        print(f"  seed {seed}: RLtools' return is {rltools_peer.run(program, seed)[1]:.0f}")
        report.aim(f"Pendulum: the return on seed {seed}", ours, at_least=-200)


def collector_steps(_seconds: float) -> float:
    """Steps a second of the collector alone, around 16 Python envs and a network of width 1."""
    from vecenv.train import train

    log: list[dict[str, Any]] = []
    least = {"hidden_size": 1, "lstm_layers": 0, "update_epochs": 1, "learning_rate": 0}
    sizes = {"num_envs": 16, "segment_length": 32, "total_timesteps": 16 * 32 * 30}
    train("CartPole-v1", vec="serial", quiet=True, on_update=log.append, **least, **sizes)
    return 32 / statistics.median(metrics["act_seconds"] for metrics in log)


def release(report: Report, args: Namespace) -> None:
    cores, task = usable_cores(), {"env": "minigrid", "native": True}
    races = {
        "--env minigrid --native, steps/s": (trainers.ours(task, cores), 1.6),
        "the collector's steps/s": (Contender(OURS, "", lambda: collector_steps), 3),
    }
    with tempfile.TemporaryDirectory() as scratch:
        packages = [None, build(RELEASE_2, Path(scratch, "release"))]
        for name, (contender, least) in races.items():
            both = [contender, contender._replace(setting="release 2")]
            new, old = report.add(name, race(both, args.seconds, args.repeats, packages=packages))
            report.aim(f"{name}: over release 2", ratio(new, old), at_least=least)


def added_memory(shape: Shape) -> Contender:
    """Its rate is the bytes a sample that a run adds to the process, at its peak."""

    def open_() -> Timer:
        importlib.import_module("vecenv.train.run.session")
        before = psutil.Process().memory_info().rss
        trainers.train_for(shape.settings, 1.0)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return lambda _: (peak - before) / shape.batch

    return Contender(OURS, str(shape), open_, usable_cores())


def growth(report: Report, args: Namespace) -> None:
    for base in SHAPES[:2]:
        shapes = {
            "as it is": base,
            "ten times the envs": base._replace(envs=10 * base.envs),
            "ten times the segment": base._replace(steps=10 * base.steps),
        }
        contenders = [trainers.ours(s.settings, usable_cores(), n) for n, s in shapes.items()]
        rates = report.add(f"{base}: steps/s", race(contenders, args.seconds, args.repeats))
        sizes = race([added_memory(shape) for shape in shapes.values()], 0, 1)
        report.add(f"{base}: added bytes a sample", sizes)
        for name, rate, size in list(zip(shapes, rates, sizes, strict=True))[1:]:
            report.aim(f"{base}, {name}: time a sample", ratio(rates[0], rate), at_most=1.3)
            report.aim(f"{base}, {name}: memory a sample", ratio(size, sizes[0]), at_most=1.3)


if __name__ == "__main__":
    parser = options(__doc__, seconds=0.5, repeats=11)
    add_jax_option(parser)
    run_sections("learners", parser, peers, rltools, release, growth)
