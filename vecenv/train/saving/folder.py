"""Making a run's folder, and keeping other runs out of it."""

import contextlib
import fcntl
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vecenv.errors import InputError

LOG_NAME, CHECKPOINT_NAME = "metrics.jsonl", "checkpoint.pt"

_locked_files: set[IO[bytes]] = set()


class FolderInUseError(InputError):
    """Another process holds its lock."""


def new_folder(env: str, wanted: Path | None, start: Path, may_be_in_use: bool = False) -> Path:
    """A folder for a new run: the one `wanted`, or one under `start` named for the env and time."""
    try:
        if wanted is not None:
            if not may_be_in_use:
                require_unused(wanted)
            wanted.mkdir(parents=True, exist_ok=True)
            return wanted
        stem = re.sub(r"[^\w-]+", "-", env).strip("-")[:60] + time.strftime("-%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            path = start / "runs" / (stem if attempt == 1 else f"{stem}-{attempt}")
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise InputError(f"cannot make the run folder: {error}") from None
    return path


def holds_seeds(folder: Path) -> bool:
    return any(folder.glob(f"seed-*/{CHECKPOINT_NAME}"))


def require_unused(folder: Path, for_seeds: bool = False) -> None:
    """An empty log is only the lock of a run that never saved."""
    if (folder / "sweep.toml").exists():
        raise InputError(
            f"{shown(folder)} already holds a sweep. Continue it with --mode sweep --resume, or "
            "choose another folder"
        )
    if holds_seeds(folder) and not for_seeds:
        raise InputError(f"{shown(folder)} holds the runs of several seeds: give --seeds again")
    log = folder / LOG_NAME
    names = ("config.toml", CHECKPOINT_NAME)
    if any((folder / name).exists() for name in names) or (log.exists() and log.stat().st_size):
        raise InputError(
            f"{shown(folder)} already holds a run. Continue it with --resume"
            f"{' and without --seeds' if for_seeds else ''}, or choose another folder"
        )


def shown(path: Path) -> Path:
    """Paths are kept absolute, as an env may change directory, and shown as the user would type."""
    with contextlib.suppress(ValueError, OSError):
        return path.relative_to(Path.cwd())
    return path


@contextlib.contextmanager
def locked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for appending, and with it lock its folder against other processes."""
    try:
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"cannot write to the run folder: {error}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUseError(
                f"{shown(path.parent)} is in use by a run that is still going"
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        _locked_files.add(file)
        try:
            yield file
        finally:
            _locked_files.discard(file)
            # A child that was forked a moment ago may not yet have let go of the file.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def _let_go_of_locks() -> None:
    """A forked child shares its parent's locks. It could hold one after the run, or release it.

    So the child's descriptors are pointed at the null device, which leaves them valid to close.
    """
    while _locked_files:
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), _locked_files.pop().fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_locks)


def named(error: OSError, path: Path) -> OSError:
    """A failed write, as on a full disk, does not say which file it was."""
    return OSError(error.errno, error.strerror, str(path))


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash at any moment, `path` is whole: the old file or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise named(error, path) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
