"""Where each update's metrics are written: metrics.jsonl with its curve, TensorBoard and W&B.

A child that a callback forks may leave through the run's own clean-up, by `sys.exit`. So each log
notes the process that opened it, and writes nothing from any other.
"""

import math
import os
import secrets
import time
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train.metrics.chart import draw_curve
from vecenv.train.metrics.names import Metrics
from vecenv.train.run.callbacks import Run
from vecenv.train.saving.folder import LOG_NAME, named, write_atomically
from vecenv.train.saving.history import logged_updates, mean_return, number


class NoLog:
    """Stands in for the MetricsLog on every rank but 0."""

    def begin(self, run: Run) -> None: ...

    def flush(self) -> None: ...

    def draw_curve(self, title: str) -> None: ...


class MetricsLog(NoLog):
    """Updates logged after the checkpoint are done again, and then replace their lines."""

    def __init__(self, folder: Path, file: IO[bytes], updates_done: int) -> None:
        self.path, self.file, self.pid = folder / LOG_NAME, file, os.getpid()
        kept = logged_updates(folder, updates_done)
        self.curve = [(metrics["step"], mean_return(metrics)) for _, metrics in kept]
        # The first new line waits for these: the length to cut the file to, and any lines that
        # must then be put back, because they came after one that is dropped.
        self.kept_bytes: int | None = 0
        with self.path.open("rb") as old:
            moved: list[bytes] = []
            for line, _ in kept:
                if moved or old.readline() != line:
                    moved.append(line)
                else:
                    self.kept_bytes += len(line)
        self.unwritten = b"".join(moved)
        self.pending: Metrics | None = None
        self.position: Metrics = {}

    def begin(self, run: Run) -> None:
        """Later hooks may add to the metrics, or raise. `flush` writes the line either way."""
        self.pending = run.metrics
        # A resume finds its place in the log by these, so a callback cannot replace them.
        self.position = {"update": run.metrics["update"], "step": run.step}

    def flush(self) -> None:
        metrics, self.pending = self.pending, None
        if metrics is None or os.getpid() != self.pid:
            return
        metrics.update(self.position)
        # It writes null for NaN. A callback may have put anything into the dict.
        self.unwritten += msgspec.json.encode(metrics, enc_hook=_plain) + b"\n"
        try:
            if self.kept_bytes is not None:
                self.file.truncate(self.kept_bytes)
                self.kept_bytes = None
            while self.unwritten:
                self.unwritten = self.unwritten[self.file.write(self.unwritten) :]
        except OSError as error:
            raise named(error, self.path) from None
        self.curve.append((metrics["step"], mean_return(metrics)))

    def draw_curve(self, title: str) -> None:
        if os.getpid() == self.pid:
            points = [(step, y) for step, y in self.curve if y is not None and math.isfinite(y)]
            write_atomically(self.path.with_name("curve.png"), draw_curve(title, points))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _numbers(metrics: Metrics) -> Metrics:
    names = (name for name in metrics if name != "step" and number(metrics, name) is not None)
    return {str(name): metrics[name] for name in names}


class Logger(Protocol):
    """An optional log. For a new one, add a setting, and open it in `Session.run`."""

    def add(self, run: Run) -> None: ...

    def close(self) -> None: ...


class TensorBoardLog:
    def __init__(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional package

        # TensorBoard reads its files in the order of their names, which give only whole seconds.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        # This hides what was logged after the checkpoint, which may be that of step 0. A new run
        # needs it too, as TensorBoard obeys it only from the second time on.
        self.writer = SummaryWriter(str(folder), purge_step=steps_done + 1)
        self.pid = os.getpid()

    def add(self, run: Run) -> None:
        for name, value in _numbers(run.metrics).items():
            self.writer.add_scalar(name, value, run.step)

    def close(self) -> None:
        if os.getpid() == self.pid:
            self.writer.close()


class WandbLog:
    """Each of wandb's own environment variables comes before the default that is chosen here."""

    def __init__(self, folder: Path, config: Config) -> None:
        import wandb  # an optional package

        id_file = folder / "wandb-id.txt"  # so that a resumed run continues the same one there
        earlier_id = id_file.read_text().strip() if id_file.exists() else None
        run_id = _variable("RUN_ID")
        is_one_of_many = (
            folder.with_name("sweep.toml").exists() or folder.name == f"seed-{config.seed}"
        )
        if run_id and is_one_of_many:
            run_id += f"-{folder.name}"  # each trial, or each seed, is a run of its own
        run_id = run_id or earlier_id or secrets.token_hex(8)
        goes_back = _variable("RESUME_FROM") or _variable("FORK_FROM")  # these exclude `resume`
        try:
            settings: dict[str, Any] = {
                "project": _variable("PROJECT") or "vecenv",
                "run_name": _variable("NAME") or _variable("RUN_NAME") or folder.name,
                "run_id": run_id,
                "root_dir": _variable("DIR") or _variable("ROOT_DIR") or str(folder),
                "resume": _variable("RESUME") or (None if goes_back else "allow"),
                "reinit": _variable("REINIT") or "create_new",
                "console": _variable("CONSOLE") or "off",  # others would break the live display
            }
            self.run = wandb.init(
                config=asdict(config), allow_val_change=True, settings=wandb.Settings(**settings)
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(f"wandb could not start: {error}") from None
        # wandb cannot take a step back, so updates that are done again after a kill are not sent
        # again. This file holds the last step that was sent.
        self.step_file, self.pid = folder / "wandb-step.txt", os.getpid()
        sent = self.step_file.read_text() if self.step_file.exists() else ""
        continues = run_id == earlier_id and not goes_back
        self.last_step = int(sent) if continues and sent.isdecimal() else 0
        self.step_file.write_text(str(self.last_step))
        write_atomically(id_file, run_id.encode())

    def add(self, run: Run) -> None:
        if run.step > self.last_step:
            self.run.log(_numbers(run.metrics), step=run.step, commit=True)
            with self.step_file.open("r+") as file:  # in place, so that a kill cannot empty it
                file.write(str(run.step))

    def close(self) -> None:
        if os.getpid() == self.pid:
            self.run.finish()


def _variable(name: str) -> str | None:
    return os.environ.get(f"WANDB_{name}") or None
