"""How one run on native envs uses the cores: what they gain, and what would limit more of them.

python -m bench.cores [SECTION ...]
"""

import hashlib
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from bench.arena import Score, race
from bench.command import options, run_sections
from bench.contenders import LIMIT, OURS, Contender
from bench.endless import endless
from bench.report import Report, ratio
from bench.trainers import EnoughError, Shape
from vecenv.machine import affinity, usable_cores
from vecenv.train import train
from vecenv.train.run.trainer import PolicyTrainer

RUNS: dict[str, dict[str, Any]] = {
    "CartPole, no memory": Shape(256, 16, 1024, 1, lstm=False).settings,
    "CartPole, LSTM": Shape(256, 16, 1024, 1).settings,
    "--preset minigrid": {"env": "MiniGrid-DoorKey-8x8-v0", "preset": "minigrid", "native": True},
}
PREDICTED_CORES = (8, 16, 64)
WARM_UPDATES = 5


def as_flags(settings: dict[str, Any]) -> list[str]:
    names = {name: f"--{name.replace('_', '-')}" for name in settings}
    return [names[k] if x is True else f"{names[k]}={x}" for k, x in settings.items()]


def speed(report: Report, args: Namespace) -> None:
    """On 1, 2, 4... cores and on all, beside as many separate runs, which share nothing."""
    cores = sorted(affinity())[: usable_cores()]
    counts = sorted({2**power for power in range(1, len(cores).bit_length())} | {len(cores)} - {1})
    for name, settings in RUNS.items():
        run = partial(endless, as_flags(settings))
        contenders = [Contender(OURS, "1 core", partial(run, cores[:1]))]
        for count in counts:
            apart = ([core] for core in cores[:count])
            contenders += [
                Contender(OURS, f"{count} cores", partial(run, cores[:count]), threads=count),
                Contender(LIMIT, f"{count} separate runs", partial(run, *apart)),
            ]
        one, *more = report.add(name, race(contenders, args.seconds, args.repeats))
        for count, joined, separate in zip(counts, more[::2], more[1::2], strict=True):
            limit = ratio(separate, one)
            least = round(0.9 * min(limit, 2), 2) if count == 2 else 0
            report.aim(f"{name}: {count} cores over one", ratio(joined, one), at_least=least)
            report.aim(f"{name}: {count} separate runs over one", limit)


class Profile(NamedTuple):
    """The seconds of some updates."""

    serial: float  # in which only the main thread had work: Python, and jobs too small to share
    busy: NDArray[np.float64]  # in shared jobs: by thread, and by the most threads a job could use
    shared: float  # that those jobs lasted

    @property
    def serial_share(self) -> float:
        return self.serial / (self.serial + self.busy.sum())

    @property
    def waiting_share(self) -> float:
        """Of the threads' time in shared jobs, which they spent waiting for each other."""
        return 1 - self.busy.sum() / (self.shared * len(self.busy))

    def speed_up(self, cores: int) -> float:
        """Amdahl's law, where no job takes more threads than it has tasks for."""
        threads = np.arange(self.busy.shape[1]).clip(1, cores)
        return (self.serial + self.busy.sum()) / (self.serial + (self.busy.sum(0) / threads).sum())


@contextmanager
def on_threads(count: int) -> Iterator[list[PolicyTrainer]]:
    """Runs take this many, whatever the cores. The list gets their trainers."""
    trainers: list[PolicyTrainer] = []

    def thread_counts(trainer: PolicyTrainer) -> tuple[int, int]:
        trainers.append(trainer)
        return count, count

    with mock.patch.object(PolicyTrainer, "_thread_counts", thread_counts):
        yield trainers


def train_until(settings: dict[str, Any], is_enough: Callable[[int], bool]) -> None:
    def check(metrics: dict[str, Any]) -> None:
        if is_enough(metrics["update"]):
            raise EnoughError

    with suppress(EnoughError), tempfile.TemporaryDirectory() as folder:
        endlessly = {"total_timesteps": 10**10, "device": "cpu", "quiet": True}
        train(run_dir=folder, on_update=check, **endlessly | settings)


def profile(settings: dict[str, Any], seconds: float) -> Profile:
    marks = []

    def is_enough(update: int) -> bool:
        ends = bool(marks) and time.perf_counter() - marks[0][0] > seconds
        if ends or update == WARM_UPDATES:
            marks.append((time.perf_counter(), *trainers[0].network.threads.times()))
        return ends

    with on_threads(max(2, usable_cores())) as trainers:
        train_until(settings, is_enough)
    elapsed, shared, busy = (last - first for first, last in zip(*marks, strict=True))
    return Profile(elapsed - shared, busy, shared)


def serial(report: Report, args: Namespace) -> None:
    """A prediction is an upper bound.

    It leaves out the threads' waits for each other, the passing of data between their cores, and
    that a thread with fewer envs does more work for each.
    """
    if usable_cores() < 2:
        raise SystemExit("the serial share takes two cores to measure")
    profiles: dict[str, list[Profile]] = {name: [] for name in RUNS}
    for _ in range(args.repeats):
        for name, settings in RUNS.items():
            profiles[name].append(profile(settings, args.seconds))
    for name, found in profiles.items():
        busy = np.median([x.busy.sum(1) / (x.serial + x.busy.sum()) for x in found], 0)
        print(f"\n{name}: each thread's shared work is", *(f"{x:.1%}" for x in busy), "of all")
        waiting = statistics.median(x.waiting_share for x in found)
        report.aim(f"{name}: waiting within shared jobs, in %", 100 * waiting)
        share = statistics.median(x.serial_share for x in found)
        report.aim(f"{name}: the serial share, in %", 100 * share, at_most=4)
        for cores in PREDICTED_CORES:
            speed_up = statistics.median(x.speed_up(cores) for x in found)
            report.aim(f"{name}: prediction for {cores} cores over one", speed_up)


def rate_and_weights(settings: dict[str, Any], threads: int, updates: int) -> tuple[float, str]:
    times = []

    def is_enough(update: int) -> bool:
        times.append(time.perf_counter())
        return update == updates

    with on_threads(threads) as trainers:
        train_until(settings, is_enough)
    (trainer,) = trainers
    samples = trainer.shape.segments * trainer.config.segment_length
    digest = hashlib.sha256(trainer.policy.flat_weights).hexdigest()
    return samples * (updates - 1) / (times[-1] - times[0]), digest


def crowded(report: Report, args: Namespace) -> None:
    """More threads than there are cores must change no result, and must not collapse."""
    counts = list(dict.fromkeys((usable_cores(), 1, 16, 64)))
    for name, settings in RUNS.items():
        scores, digests = [Score(OURS, f"{count} threads") for count in counts], set()
        for _ in range(min(args.repeats, 5)):
            for count, score in zip(counts, scores, strict=True):
                rate, digest = rate_and_weights(settings, count, updates=30)
                score.rates.append(rate)
                digests.add(digest)
        usual, *others = report.add(f"{name}, by threads", scores)
        report.aim(f"{name}: distinct final weights", len(digests), at_most=1)
        for score in others[1:]:
            name_of_aim = f"{name}: {score.setting} over {usual.setting}"
            report.aim(name_of_aim, ratio(score, usual), at_least=0.5)


if __name__ == "__main__":
    run_sections("cores", options(__doc__, seconds=0.6, repeats=21), speed, serial, crowded)
