"""Where each update's metrics are written: metrics.jsonl with its curve, TensorBoard and W&B."""

import itertools
import json
import math
import os
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import msgspec

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train.chart import draw_curve
from vecenv.train.folder import LOG_NAME, naming, write_atomically
from vecenv.train.ppo import Metrics
from vecenv.train.run.live import Run


class NoLog:
    """That of a rank other than 0."""

    def begin(self, run: Run) -> None: ...

    def flush(self, _: object = None) -> None: ...

    def draw_curve(self, title: str) -> None: ...


class MetricsLog(NoLog):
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
        self.pending: Metrics | None = None

    def begin(self, run: Run) -> None:
        """Later hooks may add to the metrics, or raise. `flush` writes the line either way."""
        self.pending = run.metrics

    def flush(self, _: object = None) -> None:
        metrics, self.pending = self.pending, None
        if metrics is None:
            return
        # It writes null for NaN. A callback may have put anything into the dict.
        line = msgspec.json.encode(metrics, enc_hook=_plain) + b"\n"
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


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _numbers(metrics: Metrics) -> Metrics:
    return {k: v for k, v in metrics.items() if isinstance(v, int | float) and k != "step"}


def _point(metrics: Metrics) -> tuple[int, float | None]:
    mean = metrics.get("recent_return", metrics["episode_return"])  # which release 1 lacks
    return int(metrics["step"]), None if mean is None else float(mean)


class TensorBoardLog:
    def __init__(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional package

        self.writer = SummaryWriter(str(folder), purge_step=steps_done + 1 if steps_done else None)

    def add(self, run: Run) -> None:
        for name, value in _numbers(run.metrics).items():
            self.writer.add_scalar(name, value, run.step)

    def close(self) -> None:
        self.writer.close()


class WandbLog:
    """wandb's own environment variables choose the project, the entity and the mode."""

    def __init__(self, folder: Path, config: Config) -> None:
        import wandb  # an optional package

        id_file = folder / "wandb-id.txt"  # so that a resumed run continues the same one there
        if not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8).encode())
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "vecenv"),
                name=os.environ.get("WANDB_NAME", folder.name),
                id=id_file.read_text().strip(),
                resume="allow",
                reinit="create_new",
                dir=folder,
                config=asdict(config),
                allow_val_change=True,
                settings=wandb.Settings(console="off"),  # which would break the live display
            )
        except wandb.Error as error:
            raise InputError(f"wandb could not start: {error}") from None

    def add(self, run: Run) -> None:
        self.run.log(_numbers(run.metrics), step=run.step, commit=True)

    def close(self) -> None:
        self.run.finish()
