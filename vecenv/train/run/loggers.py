"""Where each update's metrics are written: metrics.jsonl with its curve, and TensorBoard."""

import itertools
import json
import math
from pathlib import Path

import msgspec

from vecenv.errors import InputError
from vecenv.train.checkpoint import write_atomically
from vecenv.train.ppo import Metrics
from vecenv.train.run.curve import draw_curve
from vecenv.train.run.folder import lock


class MetricsLog:
    """Holds the folder's lock while it is open, so that two processes never write one run."""

    def __init__(self, folder: Path, updates_done: int) -> None:
        self.path = folder / "metrics.jsonl"
        try:
            self.file = self.path.open("a+b")
        except OSError as error:
            raise InputError(f"cannot write to the run folder: {error}") from None
        try:
            lock(self.file, folder)
            self.curve = self._keep_first(updates_done)
        except BaseException:
            self.file.close()
            raise

    def _keep_first(self, updates: int) -> list[tuple[int, float | None]]:
        """Drop the updates logged after the checkpoint was saved: they are done again."""
        self.file.seek(0)
        kept = [line for line in itertools.islice(self.file, updates) if line.endswith(b"\n")]
        try:
            curve = [_point(json.loads(line)) for line in kept]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is damaged: {error!r}") from None
        self.file.truncate(sum(map(len, kept)))
        return curve

    def add(self, metrics: Metrics) -> None:
        self.file.write(msgspec.json.encode(metrics) + b"\n")
        self.file.flush()
        self.curve.append(_point(metrics))

    def draw_curve(self, title: str) -> None:
        points = [(step, y) for step, y in self.curve if y is not None and math.isfinite(y)]
        write_atomically(self.path.with_name("curve.png"), draw_curve(title, points))

    def close(self) -> None:
        self.file.close()


def _point(metrics: Metrics) -> tuple[int, float | None]:
    return metrics["step"], metrics["episode_return"]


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
