"""How soon a death is noticed, and what idle workers cost.

python -m bench.faults
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import vecenv
from bench.report import Report, machine

# The worker prints its id from inside a step that never lets go of the GIL.
STUCK_PARENT = """
import os, vecenv
from gymnasium.envs.classic_control import CartPoleEnv

class Stuck(CartPoleEnv):
    def step(self, action):
        print(os.getpid(), flush=True)
        sum(range(10**13))

envs = vecenv.make(Stuck)
envs.reset()
envs.step([0])
"""


def worker_death() -> float:
    with vecenv.make("CartPole-v1", 2) as envs:
        envs.reset()
        started = time.perf_counter()
        os.kill(psutil.Process().children()[0].pid, signal.SIGKILL)
        with contextlib.suppress(vecenv.WorkerError):
            while True:
                envs.step([0, 0])
        return time.perf_counter() - started


def parent_death() -> float:
    with subprocess.Popen([sys.executable, "-c", STUCK_PARENT], stdout=subprocess.PIPE) as parent:
        assert parent.stdout
        parent.stdout.readline()
        parent.kill()
        started = time.perf_counter()
        parent.stdout.read()  # until the worker, which shares the pipe, has gone too
        return time.perf_counter() - started


def idle_cpu() -> float:
    with vecenv.make("CartPole-v1", 16, num_workers=16) as envs:
        envs.reset()
        time.sleep(0.1)
        workers = psutil.Process().children()
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(2)
        return sum(sum(worker.cpu_times()[:2]) for worker in workers) - before


def worst_of_5(measure: Callable[[], float]) -> float:
    return max(measure() for _ in range(5))


def main() -> None:
    print(machine())
    report = Report()
    report.aim("seconds from a worker's death to WorkerError", worst_of_5(worker_death), at_most=1)
    report.aim(
        "seconds from the parent's death to a stuck worker's", worst_of_5(parent_death), at_most=3
    )
    report.aim("CPU seconds that 16 idle workers use in 2 s", idle_cpu(), at_most=0.05)
    report.finish(Path("build/bench"), "faults")


if __name__ == "__main__":
    main()
