"""Latency, when workers pay, crowding, stragglers, many envs, memory, and autotune's choice.

python -m bench.scaling [SECTION ...]
"""

import math
from argparse import Namespace

import vecenv
from bench.arena import race, weigh
from bench.command import options, run_sections
from bench.contenders import OURS, limit, ours, peer_settings, puffer
from bench.report import Report, best, ratio
from bench.workloads import STRAGGLERS, WORKLOADS, Workload
from vecenv.machine import usable_cores

MINIGRID, CARTPOLE = WORKLOADS["MiniGrid"], WORKLOADS["CartPole"]


def latency(report: Report, args: Namespace) -> None:
    work = WORKLOADS["no-op"]
    pair = [ours(work, 1, num_workers=1), puffer(work, 1, backend="Multiprocessing", num_workers=1)]
    mine, theirs = report.add("round trips", race(pair, args.seconds, args.repeats))
    report.aim("one no-op env: round trips over PufferLib's", ratio(mine, theirs), at_least=1.5)


def crossover(report: Report, args: Namespace) -> None:
    """A worker on each core beside the serial backend, as a step takes longer."""
    for kind, work, counts in (
        ("Python", CARTPOLE, (2, 4, 8, 16, 32)),
        ("native", Workload("CartPole-v1"), (256, 512, 1024, 2048, 4096)),
    ):
        native = kind == "native"
        for count in counts:
            pair = [
                ours(work, count, native=native, backend="serial", num_workers=1),
                ours(work, count, native=native, backend="multiprocessing"),
            ]
            title = f"{count} {kind} CartPoles"
            serial, workers = report.add(title, race(pair, args.seconds, args.repeats))
            microseconds, gain = 1e6 * count / serial.median, ratio(workers, serial)
            print(f"  a serial step takes {microseconds:.0f} µs; workers over serial: {gain:.2f}")


def crowding(report: Report, args: Namespace) -> None:
    contenders = [ours(MINIGRID, 48, num_workers=count) for count in (2, 6, 16)]
    two, *more = report.add("MiniGrid", race(contenders, args.seconds, args.repeats))
    for score in more:
        report.aim(f"MiniGrid: {score.setting} over 2", ratio(score, two), at_least=0.85)


def stragglers(report: Report, args: Namespace) -> None:
    contenders = [ours(STRAGGLERS, 16, num_workers=16, batch_size=size) for size in (16, 4)]
    # Long runs, since a few 100 ms stalls decide a short one.
    in_step, pool = report.add("stragglers", race(contenders, 10 * args.seconds, 5))
    report.aim("stragglers: a pool of 4 over synchronous", ratio(pool, in_step), at_least=5)


def growth(report: Report, args: Namespace) -> None:
    contenders = [
        contender
        for count in (48, 480, 4800)
        for contender in (ours(CARTPOLE, count), limit(CARTPOLE, count, usable_cores()))
    ]
    scores = race(contenders, args.seconds, args.repeats)
    for score, contender, count in zip(
        scores, contenders, (48, 48, 480, 480, 4800, 4800), strict=True
    ):
        score.setting, score.memory_mb = f"{count} envs", weigh(contender).memory_mb
    mine, bare, *larger = report.add("CartPole", scores)
    for many, bare_many in (larger[:2], larger[2:]):
        slowdown = ratio(mine, many) / ratio(bare, bare_many)
        added = (many.memory_mb - mine.memory_mb) / (bare_many.memory_mb - bare.memory_mb)
        name = f"CartPole, 48 to {many.setting}"
        report.aim(f"{name}: growth of time an env over the bare loop's", slowdown, at_most=1.3)
        report.aim(f"{name}: added memory over the bare loop's", added, at_most=1.3)


def memory(report: Report, args: Namespace) -> None:
    kinds = ("AsyncVectorEnv", "SubprocVecEnv")
    peers = [c for c in peer_settings(MINIGRID, 48, usable_cores()) if c.setting in kinds]
    mine, *theirs = report.add("memory", [weigh(c) for c in (ours(MINIGRID, 48), *peers)])
    for peer in theirs:
        share = mine.memory_mb / peer.memory_mb
        report.aim(f"MiniGrid: memory over {peer.setting}'s", share, at_most=0.5)


def autotune(report: Report, args: Namespace) -> None:
    for name in ("no-op", "CartPole", "MiniGrid"):
        work = WORKLOADS[name]
        chosen = ours(work, 48, **vecenv.autotune(work.factory, 48, copy=False).best)
        every = [ours(work, 48, backend="serial", num_workers=1)] + [
            ours(work, 48, num_workers=workers, batch_size=48 // share)
            for workers in (1, 2, 3, 4, 6, 8)
            for share in (1, 2, 3, 4)
            if math.gcd(workers, share) == share
        ]
        # The best of many noisy scores is too high, so the leaders are raced again with the choice.
        scores = race(every, args.seconds / 2, 7)
        leaders = sorted(range(len(every)), key=lambda at: -scores[at].median)[:2]
        final = race([chosen, *(every[at] for at in leaders)], args.seconds, args.repeats)
        found = ratio(report.add(f"autotune on {name}", final)[0], best(final, OURS))
        report.aim(f"{name}: autotune's choice over the best of {len(every)}", found, at_least=0.9)


if __name__ == "__main__":
    parser = options(__doc__, seconds=0.2, repeats=25)
    sections = (latency, crossover, crowding, stragglers, growth, memory, autotune)
    run_sections("scaling", parser, *sections)
