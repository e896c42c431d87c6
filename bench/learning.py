"""Trains presets on several seeds, evaluates them, and prints the table of docs/benchmarks.md.

python -m bench.learning [TASK ...]
"""

import argparse
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from bench.report import machine
from vecenv.machine import usable_cores
from vecenv.train import evaluate, train

# Presets are tuned on seeds 1 to 99, and judged on these.
SEEDS = (201, 202, 203, 204, 205)
EPISODES = 200
NATIVE = {"native": True}


class Task(NamedTuple):
    preset: str
    at_least: float = -math.inf
    below: float = math.inf
    settings: dict[str, Any] | None = None
    seeds: int = 3


TASKS = {
    "minigrid": Task("minigrid", at_least=0.90, seeds=5),
    "minigrid-native": Task("minigrid", at_least=0.90, settings=NATIVE, seeds=5),
    "doorkey-native": Task("doorkey", at_least=0.90, settings=NATIVE, seeds=5),
    "hallway-native": Task("hallway", at_least=0.85, settings=NATIVE, seeds=5),
    "hallway-native-without-lstm": Task("hallway", settings=NATIVE | {"lstm_layers": 0}),
    "cartpole": Task("cartpole", at_least=475),
    "pendulum": Task("pendulum", at_least=-200),
    "memory": Task("memory", at_least=0.9),
    "memory-without-lstm": Task("memory", below=0, settings={"lstm_layers": 0}),
    "spread": Task("spread", at_least=-21),
    # An untrained policy picks its actions uniformly.
    "spread-random": Task("spread", settings={"learning_rate": 0, "total_timesteps": 1}),
}


class Outcome(NamedTuple):
    score: float
    steps: int
    seconds: float
    reached_at: int | None  # the first step at which the mean of 200 episodes met the target


def run(task: Task, seed: int) -> Outcome:
    """On one core, with the serial backend, so that runs can go side by side."""
    torch.set_num_threads(1)
    log: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"vec": "serial", "device": "cpu", "seed": seed} | (task.settings or {})
        result = train(task.preset, run_dir=folder, quiet=True, on_update=log.append, **settings)
    # Always on the Python env, whichever one it was trained on.
    score = evaluate(result.agent, episodes=EPISODES, native=False).mean_return
    good = (m["step"] for m in log if m["episodes"] >= 200 and m["episode_return"] >= task.at_least)
    return Outcome(score, log[-1]["step"], log[-1]["seconds"], next(good, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    print(machine())
    print("| task | target | return on each seed | steps to the target | steps | seconds |")
    print("| --- | --- | --- | --- | --- | --- |")
    missed = False
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {
            name: [pool.submit(run, TASKS[name], seed) for seed in SEEDS[: TASKS[name].seeds]]
            for name in args.tasks
        }
        for name, runs in futures.items():
            task, outcomes = TASKS[name], [future.result() for future in runs]
            met = all(task.at_least <= outcome.score < task.below for outcome in outcomes)
            missed |= not met
            aimed = math.isfinite(task.at_least)
            target = (
                f"at least {task.at_least:g}"
                if aimed
                else f"below {task.below:g}"
                if math.isfinite(task.below)
                else ""
            )
            cells = (
                name,
                target + ("" if met else " (MISSED)"),
                ", ".join(f"{outcome.score:.3g}" for outcome in outcomes),
                ", ".join(
                    f"{o.reached_at // 1000}k" if o.reached_at else "never"
                    for o in outcomes
                    if aimed
                ),
                f"{outcomes[0].steps:,}",
                f"{max(outcome.seconds for outcome in outcomes):.0f}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
