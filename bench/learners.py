"""The trainer's speed on compiled CartPole: beside JAX's and PufferLib's, and as its batch grows.

python -m bench.learners [SECTION ...]
"""

import importlib
import resource
from argparse import Namespace

import psutil

from bench import trainers
from bench.arena import race
from bench.command import add_jax_option, options, run_sections
from bench.contenders import OURS, Contender, Timer
from bench.report import Report, best, ratio
from bench.trainers import PUFFERLIB, Shape
from vecenv.machine import usable_cores

SHAPES = (
    Shape(256, 16, 1024, 1),
    Shape(256, 16, 1024, 1, lstm=False),
    Shape(16, 32, 256, 4),
    Shape(105, 23, 483, 2, width=53),
)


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
        report.aim(f"{shape}: over JAX", ratio(compiled, jax), at_least=2)
        report.aim(f"{shape}: over PufferLib", ratio(compiled, best(scores, PUFFERLIB)), at_least=3)
    alone = [trainers.matrix_products(library, cores) for library in ("NumPy", "torch")]
    report.add("GFLOPS of matrix products alone", race(alone, args.seconds, args.repeats))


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
    run_sections("learners", parser, peers, growth)
