"""Calls functions side by side, each in a process of its own with its share of the cores.

A job holds one end of a pipe whose other end only its parent has. That closes when the parent wants
the jobs to stop, and also when it is killed. The job then stops as on SIGTERM, with a checkpoint.
"""

import atexit
import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from vecenv.backends.inheritance import Inheritance
from vecenv.backends.process.spawn import Launcher, exit_reason
from vecenv.backends.shipping import Shipper, install_registry
from vecenv.errors import InputError, VecEnvError, WorkerError, printable
from vecenv.machine import sharing_cores
from vecenv.rows.pickling import dumps
from vecenv.train.run.interrupts import Interrupts, is_stopping

_POLL_SECONDS = 0.02
_SIGNAL_SECONDS = 0.5  # for a signal that was sent to all the processes, to reach a job too


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def first_line(error: BaseException) -> str:
    return printable(str(error).partition("\n")[0])


def side_by_side(
    functions: Mapping[str, Callable[[], Any]], jobs: int
) -> Generator[tuple[str, Outcome], None, None]:
    """Yields each function's name and outcome as it ends. At most `jobs` go at once."""
    shipper, launcher = Shipper(), Launcher()
    try:
        waiting = {name: shipper.dumps(x, lasting=True) for name, x in functions.items()}
    except Exception as error:
        raise InputError(f"the arguments cannot be sent to another process: {error}") from error
    script = getattr(sys.modules["__main__"], "__file__", None)
    surroundings = (Inheritance.of_this_process(same_machine=True), shipper.registry, script)
    running: dict[str, _Job] = {}
    with Interrupts(), contextlib.ExitStack() as stack:
        stack.callback(_stop_all, running)
        while waiting or running:
            while waiting and len(running) < jobs:
                name, sharers = next(iter(waiting)), min(jobs, len(waiting) + len(running))
                running[name] = _Job(launcher, (*surroundings, sharers, waiting.pop(name)))
            time.sleep(_POLL_SECONDS)
            for name in [name for name, job in running.items() if job.process.poll() is not None]:
                yield name, running.pop(name).outcome(name)


class _Job:
    def __init__(self, launcher: Launcher, work: tuple[Any, ...]) -> None:
        """`work` is the arguments of `_work`. One file carries it there, and the outcome back."""
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with open(self.file.fileno(), "wb", closefd=False) as buffered:
            pickle.dump(work, buffered)
        self.file.seek(0)
        self.process = subprocess.Popen(
            launcher.command(__name__, [self.file.fileno()]),
            stdin=subprocess.PIPE,
            pass_fds=[self.file.fileno()],
        )

    def ask_to_stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def outcome(self, name: str) -> Outcome:
        self.ask_to_stop()
        with self.file:
            self.file.seek(0)
            if self.process.returncode or not (pickled := self.file.read()):
                reason = exit_reason(self.process.returncode)
                return Outcome(error=WorkerError(f"the process of {name} {reason}", None))
            outcome: Outcome = pickle.loads(pickled)
            return outcome


def _stop_all(running: dict[str, _Job]) -> None:
    """It waits for their checkpoints, unless a second signal comes."""
    try:
        for job in running.values():
            job.ask_to_stop()
        for job in running.values():
            job.process.wait()
    finally:
        for job in running.values():
            job.process.kill()
            job.process.wait()
            job.file.close()


def main(descriptor: int) -> None:
    """What a job's process runs."""
    atexit.register(gc.freeze)  # or the exit spends a third of a second scanning torch's objects
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or an env that reads its input would wait
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_stop_with_parent, args=[pipe], daemon=True).start()
    try:
        with open(descriptor, "r+b") as file:
            work = pickle.load(file)
            file.truncate(file.seek(0))
            file.write(_work(*work))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _work(
    inheritance: Inheritance,
    registry: list[bytes],
    script: str | None,
    sharers: int,
    function: bytes,
) -> bytes:
    """The pickle of its Outcome."""
    inheritance.adopt()
    install_registry(registry)
    if script:  # a run names its env or its encoder by the script that defines it
        sys.modules["__main__"].__file__ = script
    try:
        with sharing_cores(sharers):
            return dumps(Outcome(pickle.loads(function)()))
    except (VecEnvError, OSError) as error:
        return dumps(Outcome(error=error))
    except Exception as error:  # the user's own, which may not survive pickling
        message = f"{error!r}\n\n{traceback.format_exc().rstrip()}"
        return dumps(Outcome(error=WorkerError(message, None)))


def _stop_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    time.sleep(_SIGNAL_SECONDS)
    if not is_stopping():  # a second signal would cut its checkpoint short
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
