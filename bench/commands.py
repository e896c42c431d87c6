"""The wall time of whole commands: beside `import torch`, and beside release 1.

python -m bench.commands [SECTION ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from bench.arena import ROOT, Score
from bench.command import options, run_sections
from bench.compare import build
from bench.contenders import OURS
from bench.learning_tasks import FIVE_SEEDS
from bench.report import Report, ratio

RELEASE = "74e0eac"
PYTHON_ENVS = ("--env", "minigrid", "--mode", "train", "--vec", "multiprocessing")
NATIVE = ("--env", "minigrid", "--native")


def python(*arguments: object) -> tuple[float, str]:
    """The seconds that it takes, and what it prints. Modules are compiled once, as for a user."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def one_update(checkout: Path, flags: tuple[str, ...]) -> float:
    with tempfile.TemporaryDirectory() as run:
        return python(checkout / "demo.py", *flags, "--total-timesteps", 1, "--run-dir", run)[0]


def start_up(report: Report, args: Namespace) -> None:
    one_update(ROOT, PYTHON_ENVS)
    torch = Score("torch", "import torch")
    runs = {flags: Score(OURS, " ".join(flags)) for flags in (PYTHON_ENVS, NATIVE)}
    for _ in range(args.repeats):
        torch.rates.append(python("-c", "import torch")[0])
        for flags, score in runs.items():
            score.rates.append(one_update(ROOT, flags))
    report.add("seconds for a run of one update", [torch, *runs.values()])
    for score in runs.values():
        name = f"one update of {score.setting}: over importing torch"
        report.aim(name, ratio(score, torch), at_most=1.6)


def whole_run(checkout: Path, flags: tuple[str, ...], seed: int) -> tuple[float, float, float]:
    """The command's seconds, its steps a second, and the return of 200 episodes in Python."""
    demo = checkout / "demo.py"
    with tempfile.TemporaryDirectory() as run:
        seconds, _ = python(demo, *flags, "--seed", seed, "--run-dir", run)
        last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
        evaluation = ("--mode", "eval", "--episodes", 200, "--no-native", "--json")
        _, printed = python(demo, *evaluation, "--checkpoint", run)
    return seconds, last["step"] / last["seconds"], json.loads(printed)["mean_return"]


def tasks(report: Report, _: Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {OURS: ROOT, "release 1": build(RELEASE, Path(scratch, "release"))}
        for checkout in checkouts.values():
            one_update(checkout, PYTHON_ENVS)
        for flags, share in ((NATIVE, 1 / 3), (PYTHON_ENVS, 1 / 2)):
            rounds = [
                [whole_run(at, flags, seed) for at in checkouts.values()] for seed in FIVE_SEEDS
            ]
            name = " ".join(flags)
            seconds, rates, returns = (
                report.add(
                    f"{name}: {measure}",
                    [Score(who, "", [r[i][k] for r in rounds]) for i, who in enumerate(checkouts)],
                )
                for k, measure in enumerate(("seconds", "steps/s", "return"))
            )
            report.aim(f"{name}: time over release 1's", ratio(*seconds), at_most=share)
            report.aim(f"{name}: the lowest return", min(returns[0].rates), at_least=0.93)
            if flags == NATIVE:
                report.aim(f"{name}: steps/s over release 1's", ratio(*rates), at_least=4)


if __name__ == "__main__":
    run_sections("commands", options(__doc__, seconds=0, repeats=9), start_up, tasks)
