"""Making a run's folder, and keeping other runs out of it."""

import fcntl
import itertools
import os
import re
import time
from pathlib import Path
from typing import IO

from vecenv.errors import InputError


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


def lock(file: IO[bytes], folder: Path) -> None:
    """Lock a folder for as long as this file of it stays open."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{folder} is in use by a run that is still going") from None
    except OSError:
        pass  # some network file systems have no locks
