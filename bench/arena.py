"""How every rate is taken: short interleaved runs, of which the median counts.

Each contender lives in a fresh process, which is stopped with all its children while another runs.
So an engine that spins when idle takes nothing from the others.
"""

import contextlib
import os
import pickle
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from bench.contenders import DEFAULTS, OURS, Contender

ROOT = Path(__file__).parents[1]
PATIENCE = 300
SCREENING_ROUNDS = 6


@dataclass
class Score:
    family: str
    setting: str
    rates: list[float] = field(default_factory=list)
    memory_mb: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    @property
    def is_default(self) -> bool:
        return self.setting.startswith(DEFAULTS)

    def __str__(self) -> str:
        style = ",.0f" if self.median >= 100 else ".3g"
        return f"{self.median:{style}} ({min(self.rates):{style}} to {max(self.rates):{style}})"


class Seat:
    """A contender's process. `package` is a folder whose vecenv it should import."""

    def __init__(self, contender: Contender, package: Path | None = None) -> None:
        self.score = Score(contender.family, contender.setting)
        self.folder = tempfile.TemporaryDirectory()  # PufferLib litters the current one
        self.log = Path(self.folder.name, "log")
        path = [package, ROOT, Path.cwd(), os.environ.get("PYTHONPATH")]
        environment = {
            "OMP_NUM_THREADS": str(contender.threads),
            "PYTHONPATH": os.pathsep.join(str(p) for p in path if p),
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [contender.python or sys.executable, "-m", "bench.arena"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder.name,
                env=os.environ | environment,
            )
        self.family: list[psutil.Process] = []
        self._send(contender.open)

    def ready(self) -> None:
        """Wait until it is open and warm, then stop it."""
        self._receive()
        self.family = self._processes()
        self._signal("suspend")

    def run(self, seconds: float) -> float:
        self._signal("resume")
        self._send(seconds)
        rate = self._receive()
        self._signal("suspend")
        return rate

    def memory_mb(self) -> float:
        """Proportional set size: a page that n processes share counts 1/n for each."""
        return sum(process.memory_full_info().pss for process in self.family) / 2**20

    def close(self) -> None:
        self.family = self._processes()
        self._signal("kill")
        self.process.communicate()
        self.folder.cleanup()

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            head = psutil.Process(self.process.pid)
            return [head, *head.children(recursive=True)]
        return self.family

    def _signal(self, method: str) -> None:
        for process in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, method)()

    def _send(self, value: Any) -> None:
        self.process.stdin.write(cloudpickle.dumps(value))
        self.process.stdin.flush()

    def _receive(self) -> float:
        answered = select.select([self.process.stdout], [], [], PATIENCE)[0]
        line = self.process.stdout.readline() if answered else b""
        if not line.strip():
            name = f"{self.score.family} {self.score.setting}"
            raise RuntimeError(f"{name} gave no answer:\n{self.log.read_text()[-2000:]}")
        return float(line)


def race(
    contenders: Sequence[Contender],
    seconds: float,
    repeats: int,
    *,
    screen: bool = False,
    packages: Sequence[Path | None] | None = None,
) -> list[Score]:
    """With `screen`, a peer's setting that falls well behind its best is not run again.

    Rounds are then shorter, so that the runs which are compared lie closer together. Default
    settings always run to the end.
    """
    with contextlib.ExitStack() as stack:
        seats, starting = [], []
        for contender, package in zip(
            contenders, packages or [None] * len(contenders), strict=True
        ):
            seats.append(stack.enter_context(contextlib.closing(Seat(contender, package))))
            starting.append(seats[-1])
            if len(starting) >= psutil.cpu_count():
                starting.pop(0).ready()
        for seat in starting:
            seat.ready()
        running = list(seats)
        for round_ in range(repeats):
            for seat in running[:: -1 if round_ % 2 else 1]:
                seat.score.rates.append(seat.run(seconds))
            if screen and round_ == SCREENING_ROUNDS - 1:
                running = [s for s in seats if not _outclassed(s.score, [t.score for t in seats])]
        return [seat.score for seat in seats]


def _outclassed(score: Score, scores: Sequence[Score]) -> bool:
    """By each one's best run, which a busy spell of the machine cannot spoil."""
    best = max(max(other.rates) for other in scores if other.family == score.family)
    return score.family != OURS and not score.is_default and max(score.rates) < 0.55 * best


def weigh(contender: Contender) -> Score:
    """Its memory after a second of stepping, with no other contender to share pages with."""
    with contextlib.closing(Seat(contender)) as seat:
        seat.ready()
        seat.score.rates.append(seat.run(1.0))
        seat.score.memory_mb = seat.memory_mb()
        return seat.score


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # envs print
    requests = os.fdopen(os.dup(0), "rb")
    try:
        run = pickle.load(requests)()
        print(run(0.1), file=answers)
        while True:
            print(run(pickle.load(requests)), file=answers)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        print(file=answers)  # its children may hold the pipe open
        time.sleep(PATIENCE)


if __name__ == "__main__":
    _serve()
