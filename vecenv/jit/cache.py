"""Keeps compiled code on disk, so that workers and later runs need not compile it again."""

import contextlib
import fcntl
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

_MOST_FILES = 200
_CHECKSUM_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("VECENV_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vecenv")


def read_or_make(key: str, make: Callable[[], bytes | None]) -> bytes | None:
    """What was kept under `key`. If there is nothing, it calls `make` and keeps what that gives.

    Other processes that want the same key wait meanwhile, so only one of them compiles.
    """
    path = folder() / f"{key}.jit"
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            stored = path.read_bytes()
        except OSError as error:
            _warn(error)
            return make()
        checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(contents).digest() == checksum:  # a killed writer leaves a part
            with contextlib.suppress(OSError):
                path.touch()
            return contents
        if (made := make()) is not None:
            try:
                file.truncate(0)
                file.write(hashlib.sha256(made).digest() + made)
            except OSError as error:
                _warn(error)
        _remove_the_least_used(path.parent)
        return made


def _remove_the_least_used(cache: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be doing the same
        files = sorted(cache.glob("*.jit"), key=lambda file: file.stat().st_mtime)
        for file in files[:-_MOST_FILES]:
            file.unlink()


def _warn(error: OSError) -> None:
    warnings.warn(
        f"a JitEnv's compiled code cannot be kept ({error}), so each start compiles it again. "
        "Set VECENV_CACHE_DIR to a folder that can be written",
        stacklevel=2,
    )
