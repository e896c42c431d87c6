"""What a step costs on Ray, with two nodes on this machine, beside multiprocessing.

python tests/loopback.py python -m bench.cluster
"""

import statistics
import timeit
from functools import partial

import numpy as np

import vecenv
from bench.report import machine
from bench.workloads import WORKLOADS
from tests.loopback import two_nodes

CASES = (("no-op", 1), ("no-op", 2), ("no-op", 8), ("no-op image", 2))
ENVS_PER_WORKER = 24


def microseconds(workload: str, workers: int) -> list[float]:
    """Of one step, on Ray and on multiprocessing."""
    count = workers * ENVS_PER_WORKER
    make = partial(vecenv.make, WORKLOADS[workload].factory, count, num_workers=workers, copy=False)
    with make(backend="ray") as far, make() as near:
        steps = [partial(envs.step, np.zeros(count, np.int64)) for envs in (far, near)]
        far.reset()
        near.reset()
        rounds = [[timeit.timeit(step, number=100) * 1e4 for step in steps] for _ in range(15)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


if __name__ == "__main__":
    print(f"{machine()}\n\n| env | workers | Ray, µs a step | multiprocessing |")
    print("| --- | --- | --- | --- |")
    with two_nodes():
        for workload, workers in CASES:
            far, near = microseconds(workload, workers)
            print(f"| {workload} | {workers} | {far:,.0f} | {near:,.0f} |", flush=True)
