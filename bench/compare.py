"""Races the engines of two commits, and exits with 1 if the newer is slower beyond noise.

python -m bench.compare OLD [NEW]
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.arena import ROOT, race
from bench.command import options
from bench.contenders import ours
from bench.workloads import WORKLOADS

TOLERANCE = 0.9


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
    return folder


def main() -> None:
    parser = options(__doc__, seconds=0.25, repeats=16)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    slower = False
    with tempfile.TemporaryDirectory() as scratch:
        packages = [build(getattr(args, side), Path(scratch, side)) for side in ("old", "new")]
        for name in args.workloads:
            for backend in ("serial", "multiprocessing"):
                pair = [ours(WORKLOADS[name], 48, backend=backend)] * 2
                old, new = race(pair, args.seconds, args.repeats, packages=packages)
                slower |= (verdict := is_slower(old.rates, new.rates))
                print(f"{name}, {backend}: {old} -> {new}{'  SLOWER' * verdict}", flush=True)
    raise SystemExit(slower)


if __name__ == "__main__":
    main()
