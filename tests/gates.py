"""Ways for a test and its envs to wait for each other, so that no result depends on speed.

A gate is a file in the test's folder, which the workers share. Workers import this module.
"""

import contextlib
import os
import time
from pathlib import Path

from vecenv.backends.process.backend import Multiprocessing
from vecenv.backends.process.spawn import Ending


def open_gate(name):
    Path(name).touch()


def wait_at_gate(name):
    while not Path(name).exists():
        time.sleep(0.005)


@contextlib.contextmanager
def timed():
    """Marks what an env does meanwhile as subject to the engine's time limits."""
    marker = Path(f"timed-{os.getpid()}")
    try:
        marker.touch()
        yield
    finally:
        marker.unlink(missing_ok=True)


def hang():
    with timed():
        wait_at_gate("never opened")


def limit_only_timed_work(monkeypatch):
    """Apply `timeout`, `close_timeout` and the grace periods only to envs that are in `timed()`.

    A test can then give a short limit to an env that hangs. A healthy worker does not have to beat
    that limit, which it might fail to do on a busy machine.
    """
    check, advance = Multiprocessing._death_or_timeout, Ending.advance

    def is_timed(process):
        return Path(f"timed-{process._popen.pid}").exists()

    def check_if_timed(backend, worker, waited, now):
        if not is_timed(backend.processes[worker]):
            waited = 0
            backend.leaving.pop(worker, None)
        return check(backend, worker, waited, now)

    def advance_if_timed(ending, seconds):
        all_closed = ending.env is not None and ending.env >= ending.num_envs
        counts = all_closed or (is_timed(ending.process) and not ending.signalled)
        return advance(ending, seconds if counts else 0)

    monkeypatch.setattr(Multiprocessing, "_death_or_timeout", check_if_timed)
    monkeypatch.setattr(Ending, "advance", advance_if_timed)
