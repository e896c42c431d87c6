"""Where each update's metrics are written: metrics.jsonl with its curve, and TensorBoard."""

import itertools
import json
import math
from pathlib import Path
from typing import IO

import msgspec

from vecenv.errors import InputError
from vecenv.train.folder import LOG_NAME, naming, write_atomically
from vecenv.train.ppo import Metrics
from vecenv.train.run.curve import draw_curve


class MetricsLog:
    """Updates logged after the checkpoint are done again, and then replace their lines."""

    def __init__(self, folder: Path, file: IO[bytes], updates_done: int) -> None:
        self.path, self.file = folder / LOG_NAME, file
        with self.path.open("rb") as lines:
            kept = [line for line in itertools.islice(lines, updates_done) if line.endswith(b"\n")]
        try:
            self.curve = [_point(json.loads(line)) for line in kept]
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise InputError(f"{self.path} is damaged: {error!r}") from None
        self.kept_bytes: int | None = sum(map(len, kept))

    def add(self, metrics: Metrics) -> None:
        line = msgspec.json.encode(metrics) + b"\n"  # which writes null for NaN
        with naming(self.path):
            if self.kept_bytes is not None:
                self.file.truncate(self.kept_bytes)
                self.kept_bytes = None
            while line:
                line = line[self.file.write(line) :]
        self.curve.append(_point(metrics))

    def draw_curve(self, title: str) -> None:
        points = [(step, y) for step, y in self.curve if y is not None and math.isfinite(y)]
        write_atomically(self.path.with_name("curve.png"), draw_curve(title, points))


def _point(metrics: Metrics) -> tuple[int, float | None]:
    mean = metrics["episode_return"]
    return int(metrics["step"]), None if mean is None else float(mean)


class TensorBoardLog:
    def __init__(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional package

        self.writer = SummaryWriter(str(folder), purge_step=steps_done + 1 if steps_done else None)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if value is not None and name != "step":
                self.writer.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self.writer.close()
