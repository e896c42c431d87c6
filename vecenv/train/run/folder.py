"""A run folder: its config, its log of metrics and its learning curve."""

import fcntl
import io
import itertools
import json
import os
import re
import time
from pathlib import Path
from typing import IO, Any

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train.checkpoint import write_atomically

Metrics = dict[str, Any]


def new_folder(env: str, wanted: str | os.PathLike[str] | None) -> Path:
    """An empty folder for a new run: the one `wanted`, or one named for the env and the time."""
    try:
        if wanted is not None:
            require_unused(wanted)
            Path(wanted).mkdir(parents=True, exist_ok=True)
            return Path(wanted)
        stem = re.sub(r"[^\w-]+", "-", env).strip("-")[:60] + time.strftime("-%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise InputError(f"cannot make the run folder: {error}") from None
    return path


def require_unused(path: str | os.PathLike[str]) -> None:
    names = ("config.toml", "checkpoint.pt", "metrics.jsonl", "sweep.toml")
    if any(Path(path, name).exists() for name in names):
        raise InputError(
            f"{path} already holds a run. Continue it with --resume, or choose another folder"
        )


def claim(file: IO[bytes], folder: Path) -> None:
    """Lock a folder for as long as this file of it stays open."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{folder} is in use by a run that is still going") from None
    except OSError:
        pass  # some network file systems have no locks


class RunLog:
    """Holds the folder's lock while it is open, so that two processes never write one run."""

    def __init__(self, folder: Path, config: Config, updates_done: int) -> None:
        self.folder = folder
        self.env = config.env
        self.board: Any = None
        try:
            self.file = (folder / "metrics.jsonl").open("a+b")
        except OSError as error:
            raise InputError(f"cannot write to the run folder: {error}") from None
        try:
            self._open(config, updates_done)
        except BaseException:
            self.file.close()
            raise

    def _open(self, config: Config, updates_done: int) -> None:
        claim(self.file, self.folder)
        # Updates logged after the checkpoint was saved are about to be done again.
        self.file.seek(0)
        kept = [line for line in itertools.islice(self.file, updates_done) if line.endswith(b"\n")]
        try:
            self.curve = [_point(json.loads(line)) for line in kept]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder / 'metrics.jsonl'} is damaged: {error!r}") from None
        self.file.truncate(sum(map(len, kept)))
        write_atomically(self.folder / "config.toml", config.to_toml().encode())
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            resumed_at = self.curve[-1][0] + 1 if self.curve else None
            self.board = SummaryWriter(str(self.folder), purge_step=resumed_at)

    def add(self, metrics: Metrics) -> None:
        self.file.write(json.dumps(metrics).encode() + b"\n")
        self.file.flush()
        self.curve.append(_point(metrics))
        if self.board:
            for name, value in metrics.items():
                if value is not None and name != "step":
                    self.board.add_scalar(name, value, metrics["step"])

    def draw_curve(self) -> None:
        from matplotlib.figure import Figure  # slow to import, and needed only at the end

        points = [(step, value) for step, value in self.curve if value is not None]
        figure = Figure(figsize=(6, 3.4), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.plot([step for step, _ in points], [value for _, value in points])
        axes.set_title(self.env, parse_math=False)
        axes.set(xlabel="agent steps", ylabel="mean return, last 200 episodes")
        axes.grid(alpha=0.3)
        image = io.BytesIO()
        figure.savefig(image, format="png")
        write_atomically(self.folder / "curve.png", image.getvalue())

    def close(self) -> None:
        if self.board:
            self.board.close()
        self.file.close()


def _point(metrics: Metrics) -> tuple[int, float | None]:
    return metrics["step"], metrics["episode_return"]
