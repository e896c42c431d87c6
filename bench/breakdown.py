"""Where the time goes in one step of 48 no-op envs, and what a trip to a worker adds.

python -m bench.breakdown
"""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import vecenv
from bench.report import machine
from bench.workloads import WORKLOADS


def microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    times = {name: [] for name in calls}
    for _ in range(41):
        for name, call in calls.items():
            times[name].append(timeit.timeit(call, number=1000) * 1000)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    factory, actions = WORKLOADS["no-op"].factory, np.zeros(48, np.int64)
    serial = partial(vecenv.make, factory, backend="serial", num_workers=1, copy=False)
    with (
        serial(48) as views,
        serial(48, copy=True) as copies,
        serial(1) as near,
        vecenv.make(factory, 1, copy=False) as far,
    ):
        for envs in (views, copies, near, far):
            envs.reset()
        worker = views._engine.pool.backend.workers[0]
        pairs = [(env.step, actions[0]) for env in worker.envs]
        t = microseconds(
            {
                "envs": lambda: [step(action) for step, action in pairs],
                "loop": worker.adapter.step,
                "actions": partial(views._engine.write_actions, actions, (0,)),
                "views": partial(views.step, actions),
                "copies": partial(copies.step, actions),
                "near": partial(near.step, actions[:1]),
                "far": partial(far.step, actions[:1]),
            }
        )
    parts = {
        "For comparison, the 48 bare calls of `env.step` from Python": t["envs"],
        "The C loop: those calls, building actions, checking and packing results": t["loop"],
        "Checking the actions and writing them": t["actions"],
        "The parent's Python, and the `Batch`": t["views"] - t["loop"] - t["actions"],
        "**A serial step**": t["views"],
        "Added by `copy=True`": t["copies"] - t["views"],
        "Added by a trip to a worker with a core of its own": t["far"] - t["near"],
    }
    print(f"{machine()}\n\n| part | µs |\n| --- | --- |")
    print("\n".join(f"| {name} | {value:.1f} |" for name, value in parts.items()))


if __name__ == "__main__":
    main()
