"""Keeps standard output for one JSON object."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import msgspec


def as_json(value: object) -> str:
    """Valid JSON, in which a number that is not finite is null."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


@contextlib.contextmanager
def stdout_to_stderr(enabled: bool) -> Iterator[Callable[[str], None]]:
    """By descriptor too, so that it also holds for C code and for workers started meanwhile.

    Yields a function that prints a line to the real standard output.
    """
    real = sys.stdout
    if not enabled or real is None:
        yield lambda line: print(line, flush=True)
        return
    real.flush()
    kept = os.dup(1)

    def print_to_real(line: str) -> None:
        real.flush()
        os.dup2(kept, 1)
        print(line, file=real, flush=True)
        os.dup2(2, 1)

    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield print_to_real
    finally:
        real.flush()
        os.dup2(kept, 1)
        os.close(kept)
