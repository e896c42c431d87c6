"""Finds the fastest backend, worker count and pool size for an env, by timing them on it."""

import contextlib
import itertools
import math
import numbers
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil

from vecenv.adapters.factories import Factory
from vecenv.engine.make import PROCESS_BYTES, make
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.machine import usable_cores, usable_memory
from vecenv.rows.batch import Batch
from vecenv.rows.plan import MAX_ENVS, split
from vecenv.tools.random_actions import random_actions
from vecenv.validation import require_int

_RACE_RUNS = 7  # of each side, when a candidate races the leader
_CLEAR_LOSS = 0.7  # of the leader's rate
_MARGIN = 1.03  # simpler settings are tried first, and a later one must win by this much
# A warm-up goes in rounds, in each of which every env steps once. It ends after a few quick rounds
# in a row, or at one of the two limits.
_QUICK_ROUNDS, _QUICK_SECONDS = 3, 0.02
_MOST_WARM_UP_ROUNDS, _MOST_WARM_UP_SECONDS = 10, 10.0


@dataclass(frozen=True)
class Tuning:
    """What `autotune` returns.

    Attributes:
        best: `backend`, `num_workers` and `batch_size`, to pass to `make`.
        trials: Each candidate's three settings, with `steps_per_second` and `memory_mb` where they
            were measured, and `skipped`: None, or why it is out.
    """

    best: dict[str, Any]
    trials: list[dict[str, Any]]


def autotune(
    env: str | Factory | Sequence[str | Factory],
    num_envs: int | None = None,
    *,
    seconds: float = 20.0,
    max_memory_mb: float | None = None,
    **arguments: Any,
) -> Tuning:
    """Time candidate settings on `env` under random actions, and return the fastest.

    Args:
        env: As for `make`.
        num_envs: Likewise.
        seconds: The time to spend. A step or a start-up under way is always finished, and the
            time that an env's first reset and steps spend on compiling or loading is not counted.
        max_memory_mb: What the engine may add to this process's memory. By default, four fifths
            of what is free.
        arguments: Passed to `make`. A `backend`, `num_workers` or `batch_size` is held fixed.

    Returns:
        The fastest settings, and what was measured for each candidate.

    Raises:
        InputError: An argument cannot be used, or no setting fits `max_memory_mb`.
        WorkerError: The env failed.
    """
    if max_memory_mb is None:
        max_memory_mb = 0.8 * min(psutil.virtual_memory().available, usable_memory()) / 2**20
    for name, value in (("seconds", seconds), ("max_memory_mb", max_memory_mb)):
        if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise InputError(f"{name} must be a positive number, got {value!r}")
    if num_envs is None:
        num_envs = len(env) if isinstance(env, list | tuple) else 1
    count = require_int("num_envs", num_envs, high=MAX_ENVS)
    held = {key: arguments.pop(key, None) for key in ("backend", "num_workers", "batch_size")}
    if arguments.get("timeout") is not None:
        held["backend"] = held["backend"] or "multiprocessing"
    candidates = list(_candidates(count, usable_cores(), **held))
    search = _Search(partial(make, env, count, **arguments), seconds, max_memory_mb)
    with contextlib.closing(search):
        trials = [
            search.attempt(settings, candidates_left=len(candidates) - tried)
            for tried, settings in enumerate(candidates)
        ]
        if search.leader is None:
            least = min(trial["memory_mb"] or math.inf for trial in trials)
            raise InputError(
                f"no setting fits max_memory_mb={max_memory_mb:,.0f}: the smallest that was "
                f"measured takes {least:,.0f} MB. Use fewer envs"
            )
        return Tuning(search.leader.settings, trials)


def _candidates(
    count: int, cores: int, backend: str | None, num_workers: int | None, batch_size: int | None
) -> Iterator[dict[str, Any]]:
    """Likely settings, the simplest first. Those that come to the same split appear once."""
    default = split(count, num_workers, batch_size, cores)  # refuses held values that cannot fit
    if backend in (None, "serial"):
        fewest = split(count, num_workers, batch_size, 1)
        yield {
            "backend": "serial",
            "num_workers": fewest.num_workers,
            "batch_size": fewest.batch_size,
        }
    if backend == "serial":
        return
    # (workers, batches): a pool keeps the cores busy, and more workers suit envs that sleep.
    shapes = [(cores, 1), (cores, 2), (2 * cores, 2), (cores - 1, 1), (cores // 2, 1)]
    shapes += [(3 * cores, 3), (4 * cores, 4), (4 * cores, 1)]
    plans = [default]
    for workers, batches in shapes:
        with contextlib.suppress(InputError):
            size = batch_size or count // batches
            plans.append(split(count, num_workers or workers, size, cores))
    for plan in dict.fromkeys(plans):
        name = backend or "multiprocessing"
        yield {"backend": name, "num_workers": plan.num_workers, "batch_size": plan.batch_size}


class _Runner:
    """An engine with one candidate's settings, warmed up and ready to be timed."""

    def __init__(
        self, open_engine: Callable[..., VecEnv], settings: dict[str, Any], quick_seconds: float
    ) -> None:
        self.settings = settings
        self.rate = 0.0
        before = _memory_mb()
        self.envs: VecEnv | None = open_engine(**settings)
        try:
            started = time.perf_counter()
            self.batch = self.envs.reset(seed=0)
            engine_of(self.envs).wait_for_all()
            reset_seconds = time.perf_counter() - started
            spec, rng = engine_of(self.envs).spec, np.random.default_rng(0)
            self.draw: Callable[[Batch], Any] = lambda batch: random_actions(
                spec, len(batch.mask), batch.action_mask, rng
            )
            self.ready_made = itertools.cycle([self.draw(self.batch) for _ in range(16)])
            rounds = self._warm_up(quick_seconds)
        except BaseException:
            self.close()
            raise
        self.memory_mb = max(0.0, _memory_mb() - before)
        self.round_seconds = min(rounds)
        # What the envs spent only because they were new, as when Numba compiles.
        self.one_off_seconds = reset_seconds + sum(rounds) - len(rounds) * self.round_seconds

    def _warm_up(self, quick_seconds: float) -> list[float]:
        """Step until slow first steps are over. Returns the seconds of each round."""
        assert self.envs
        rounds: list[float] = []
        while len(rounds) < _MOST_WARM_UP_ROUNDS and sum(rounds[1:]) < _MOST_WARM_UP_SECONDS:
            started = time.perf_counter()
            for _ in range(0, self.envs.num_envs, self.settings["batch_size"]):
                self.run(0)
            rounds.append(time.perf_counter() - started)
            if len(rounds) >= _QUICK_ROUNDS and max(rounds[-_QUICK_ROUNDS:]) < quick_seconds:
                break
        return rounds

    def run(self, seconds: float) -> float:
        """Step at least once, and return env steps a second. No step is left in flight."""
        assert self.envs
        steps, started = 0, time.perf_counter()
        while not steps or time.perf_counter() - started < seconds:
            unmasked = self.batch.action_mask is None
            self.batch = self.envs.step(
                next(self.ready_made) if unmasked else self.draw(self.batch)
            )
            steps += self.settings["batch_size"]
        engine_of(self.envs).wait_for_all()
        return steps / (time.perf_counter() - started)

    def close(self) -> None:
        if self.envs:
            self.envs.close()
            self.envs = None


class _Search:
    """Each candidate races the leader so far in alternating runs, so drift hits both alike."""

    def __init__(self, open_engine: Callable[..., VecEnv], seconds: float, cap_mb: float) -> None:
        self.open_engine = open_engine
        self.deadline = time.perf_counter() + seconds
        self.cap_mb = cap_mb
        self.leader: _Runner | None = None
        self.memory: dict[int, float] = {}  # in MB, by the number of worker processes
        self.start_seconds = 0.0  # for each process, when the last runner started

    def attempt(self, settings: dict[str, Any], candidates_left: int) -> dict[str, Any]:
        trial = settings | {"steps_per_second": None, "memory_mb": None, "skipped": None}
        processes = 0 if settings["backend"] == "serial" else settings["num_workers"]
        expected_mb, started = self._expected_mb(processes), time.perf_counter()
        if expected_mb > self.cap_mb:
            return trial | {"skipped": "would pass the memory cap"}
        if self.leader and not self._has_time_to_start(processes):
            return trial | {"skipped": "out of time"}
        if self.leader and self.leader.memory_mb + expected_mb > self.cap_mb:
            self.leader.close()  # no room for both: its last rate stands for it
        known_round = self.leader.round_seconds if self.leader else 0.0
        runner = _Runner(self.open_engine, settings, max(_QUICK_SECONDS, 2 * known_round))
        try:
            self.deadline += runner.one_off_seconds
            took = time.perf_counter() - started - runner.one_off_seconds
            self.start_seconds = took / max(processes, usable_cores())
            trial["memory_mb"] = self.memory[processes] = runner.memory_mb
            if runner.memory_mb > self.cap_mb:
                return trial | {"skipped": "passed the memory cap"}
            share = (self.deadline - time.perf_counter()) / candidates_left
            if self._beats_leader(runner, share):
                self.close()
                self.leader = runner
            return trial | {"steps_per_second": runner.rate}
        finally:
            if runner is not self.leader:
                runner.close()

    def _has_time_to_start(self, processes: int) -> bool:
        return time.perf_counter() + self.start_seconds * processes <= self.deadline

    def _beats_leader(self, runner: _Runner, seconds: float) -> bool:
        leader, until = self.leader, time.perf_counter() + seconds
        rates, ratios = [], []
        for _ in range(_RACE_RUNS if leader else 2):
            rates.append(runner.run(seconds / _RACE_RUNS / 2))
            if leader:
                rival = leader.run(seconds / _RACE_RUNS / 2) if leader.envs else leader.rate
                ratios.append(rates[-1] / rival)
            # A clear loser leaves its time to the close races.
            if time.perf_counter() > until or (len(ratios) > 1 and max(ratios) < _CLEAR_LOSS):
                break
        runner.rate = statistics.median(rates)
        return not leader or statistics.median(ratios) > _MARGIN

    def _expected_mb(self, processes: int) -> float:
        """The envs take the same however they are split, and each process adds an interpreter."""
        if not self.memory:
            return 0.0
        low, high = min(self.memory), max(self.memory)
        each = (self.memory[high] - self.memory[low]) / max(1, high - low)
        return self.memory[high] + max(each, PROCESS_BYTES / 2**20) * (processes - high)

    def close(self) -> None:
        if self.leader:
            self.leader.close()


def _memory_mb() -> float:
    """This process's resident memory, plus what its descendants do not share, as Linux can tell.

    The proportional size would move whenever another program that uses torch starts or ends.
    """
    me = psutil.Process()
    total = me.memory_info().rss
    for process in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().uss if psutil.LINUX else process.memory_info().rss
    return total / 2**20
