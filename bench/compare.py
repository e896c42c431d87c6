"""Races two commits at stepping, training and evaluating. Exits with 1 if the newer is slower.

python -m bench.compare OLD [NEW]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench.arena import ROOT, race
from bench.command import options
from bench.contenders import OURS, Contender, Timer, ours
from bench.report import ratio
from bench.workloads import WORKLOADS, Workload

TOLERANCE = 0.9
# Stated here, so that both commits do the same work even if a task has been tuned between them.
LAVA = {"env": "minigrid", "hidden_size": 64, "segment_length": 16, "minibatch_size": 256}
POLE = {"env": "CartPole-v1", "vec": "serial", "hidden_size": 64, "total_timesteps": 4_000}
TRAININGS = {
    "minigrid, native": LAVA
    | {"native": True, "num_envs": 256, "update_epochs": 1, "total_timesteps": 20_000},
    "minigrid": LAVA | {"num_envs": 48, "update_epochs": 2, "total_timesteps": 3_000},
    "cartpole": POLE,
    "cartpole, own encoder": POLE | {"encoder": (4, 64)},  # which keeps it on the torch path
    "pendulum": POLE | {"env": "Pendulum-v1", "native": True, "total_timesteps": 6_000},
}


def is_slower(old: Sequence[float], new: Sequence[float]) -> bool:
    """Runs side by side share the machine's mood, so they are judged in pairs.

    A slowdown needs a median more than a tenth lower, and at least three pairs in four to agree.
    """
    ratios = [b / a for a, b in zip(old, new, strict=True)]
    return statistics.median(ratios) < TOLERANCE and sum(r < 1 for r in ratios) >= 0.75 * len(
        ratios
    )


def build(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        raise SystemExit(2)  # git has said why
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=folder, check=True)
    shutil.rmtree(folder / "bench", ignore_errors=True)  # both sides run this checkout's races
    return folder


def stepping() -> Iterator[tuple[str, Contender]]:
    for name, work in WORKLOADS.items():
        for backend in ("serial", "multiprocessing"):
            yield f"{name}, {backend}", ours(work, 48, backend=backend)
    yield "no-op, serial, copied", ours(WORKLOADS["no-op"], 48, backend="serial", copy=True)
    for name in ("CartPole-v1", "MiniGrid-LavaGapS7-v0"):
        yield f"native {name}", ours(Workload(name), 1024, backend="serial", native=True)


def training() -> Iterator[tuple[str, Contender]]:
    for name, settings in TRAININGS.items():
        yield (
            f"training {name}",
            Contender(OURS, name, lambda s=settings: partial(training_rate, s)),
        )


def training_rate(settings: dict[str, Any], _seconds: float) -> float:
    """Steps a second of one short run, its first update aside."""
    from torch import nn

    from vecenv.train import train

    if "encoder" in settings:
        settings = settings | {"encoder": nn.Sequential(nn.Linear(*settings["encoder"]), nn.Tanh())}
    log: list[dict[str, Any]] = []
    train(quiet=True, on_update=log.append, device="cpu", **settings)
    return statistics.harmonic_mean(metrics["sps"] for metrics in log[1:])


def evaluating() -> Iterator[tuple[str, Contender]]:
    for task in ("minigrid", "doorkey", "cartpole"):
        yield f"evaluating {task}, native", Contender(OURS, task, partial(evaluation_timer, task))


def evaluation_timer(task: str) -> Timer:
    """Its rate is the episodes a second of a whole `evaluate`, with a trained agent."""
    from vecenv.train import evaluate, train

    agent = train(task, native=True, quiet=True, device="cpu").agent

    def rate(_seconds: float) -> float:
        started = time.perf_counter()
        return evaluate(agent).episodes / (time.perf_counter() - started)

    return rate


def main() -> None:
    parser = options(__doc__, seconds=0.25, repeats=16)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=[""],
        help="only races whose names begin with one of these",
    )
    args = parser.parse_args()
    races = [
        r
        for r in (*stepping(), *training(), *evaluating())
        if r[0].startswith(tuple(args.workloads))
    ]
    if not races:
        parser.error(f"no race's name begins with {' or '.join(args.workloads)}")
    slower = False
    with tempfile.TemporaryDirectory() as scratch:
        packages = [build(getattr(args, side), Path(scratch, side)) for side in ("old", "new")]
        for name, contender in races:
            old, new = race([contender] * 2, args.seconds, args.repeats, packages=packages)
            slower |= (verdict := is_slower(old.rates, new.rates))
            outcome = f"{ratio(new, old):.2f}{', SLOWER' if verdict else ''}"
            print(f"{name}: {old} -> {new}: {outcome}", flush=True)
    raise SystemExit(slower)


if __name__ == "__main__":
    main()
