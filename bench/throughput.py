"""Steps a second of vecenv's two backends beside Gymnasium's two, all with default settings.

python -m bench.throughput [ENV ...]
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

import vecenv
from bench.timing import interleaved, machine
from vecenv.factories import resolve

MINIGRID, MINIGRID_TARGET = "MiniGrid-LavaGapS7-v0", 1.5


def factory_for(name: str) -> Callable[[], Any]:
    make = resolve(name)
    if not name.startswith("MiniGrid-"):
        return make
    # Gymnasium's shared memory cannot hold the mission, so every engine goes without it.
    return lambda: gymnasium.wrappers.FilterObservation(make(), ["direction", "image"])


def random_actions(space: Any, count: int) -> Iterator[Any]:
    batched = batch_space(space, count)
    batched.seed(0)
    return itertools.cycle([batched.sample() for _ in range(997)])


def ours(stack: contextlib.ExitStack, name: str, count: int, backend: str) -> Callable[[], int]:
    envs = stack.enter_context(vecenv.make(factory_for(name), count, backend=backend))
    actions = random_actions(envs.single_action_space, count)
    envs.reset(seed=0)

    def run() -> int:
        envs.step(next(actions))
        return count

    return run


def gymnasiums(stack: contextlib.ExitStack, name: str, count: int, kind: Any) -> Callable[[], int]:
    envs = stack.enter_context(contextlib.closing(kind([factory_for(name)] * count)))
    actions, resetting = random_actions(envs.single_action_space, count), 0
    envs.reset(seed=0)

    def run() -> int:
        # An env that has just ended spends this call on its reset, which is not a step.
        nonlocal resetting
        stepped = count - resetting
        _, _, terminated, truncated, _ = envs.step(next(actions))
        resetting = np.count_nonzero(terminated | truncated)
        return stepped

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=[MINIGRID, "CartPole-v1"])
    parser.add_argument("--num-envs", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    print(machine("numpy", "gymnasium", "minigrid"))
    missed = False
    for name in args.envs:
        with contextlib.ExitStack() as stack:
            setup = (stack, name, args.num_envs)
            runners = {
                "Gymnasium async": gymnasiums(*setup, gymnasium.vector.AsyncVectorEnv),
                "Gymnasium sync": gymnasiums(*setup, gymnasium.vector.SyncVectorEnv),
                "vecenv serial": ours(*setup, "serial"),
                "vecenv multiprocessing": ours(*setup, "multiprocessing"),
            }
            rates = interleaved(runners, args.seconds, args.repeats)
        peer = max(rates["Gymnasium sync"].median, rates["Gymnasium async"].median)
        print(f"\n{name}, {args.num_envs} envs: steps/s, and the ratio to Gymnasium's faster class")
        for label, rate in rates.items():
            print(f"  {label:<24}{rate!s:>34}  {rate.median / peer:5.2f}x")
        if name == MINIGRID and rates["vecenv multiprocessing"].median < MINIGRID_TARGET * peer:
            print(f"  below the target of {MINIGRID_TARGET}x")
            missed = True
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
