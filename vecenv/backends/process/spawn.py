"""Starting, watching and ending worker processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vecenv.backends.process.child import USER_SIGNALS, WorkerArguments
from vecenv.backends.remote import SIGNAL_SECONDS, import_path

_THREAD_CAPS = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# With these, importing mpi4py in a worker would try to join the parent's MPI job.
_MPI_PREFIXES = ("OMPI_", "PMI_")
_LONGEST_TICK = 0.1

# Loads the very package that the parent runs, wherever sys.path would find another first.
_BOOT = """\
import importlib.machinery, importlib.util, json, sys
root, sys.path[:], module, arguments = json.loads(sys.argv.pop())
spec = importlib.machinery.PathFinder.find_spec("vecenv", [root])
spec.loader.exec_module(sys.modules.setdefault("vecenv", importlib.util.module_from_spec(spec)))
importlib.import_module(module).main(*arguments)
"""


class Launcher:
    """Notes the program's surroundings once, so that a replacement starts as the first did."""

    def __init__(self) -> None:
        self.folder = os.getcwd()
        self.path = import_path()
        self.environment = _environment()
        # What multiprocessing passes on: -O, -W, -X and the like.
        self.flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
        if getattr(sys.__stdout__, "write_through", False):
            self.flags.append("-u")

    def command(self, module: str, arguments: Sequence[float]) -> list[str]:
        """For a fresh interpreter that calls `main` of one of vecenv's modules."""
        boot = json.dumps([str(Path(__file__).parents[3]), self.path, module, arguments])
        return [sys.executable, *self.flags, "-P", "-c", _BOOT, boot]

    def launch(self, arguments: WorkerArguments) -> "subprocess.Popen[bytes]":
        """A fresh interpreter. It leads a process group, which Ctrl-C at a terminal misses."""
        # The worker inherits the mask, and unblocks these signals once it can survive them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, USER_SIGNALS)
        try:
            return subprocess.Popen(
                self.command(WorkerArguments.__module__, astuple(arguments)),
                stdin=subprocess.DEVNULL,
                pass_fds=arguments.descriptors,
                cwd=self.folder if os.path.isdir(self.folder) else None,
                env=self.environment,
                process_group=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_reason(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "unnamed"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code} ({name}){hint}"


class Process:
    def __init__(self, popen: "subprocess.Popen[bytes]", closing: NDArray[np.int64]) -> None:
        self._popen = popen
        self._closing = closing

    @property
    def closing(self) -> int | None:
        """Which of its envs it is closing: None before the first, and huge after the last."""
        return int(self._closing[0]) - 1 if self._closing[0] else None

    def exit_reason(self) -> str | None:
        """How it ended, or None while it runs."""
        if self._popen.returncode is None and self._popen.poll() is not None:
            self._kill_group()  # at once, while the id can still be no other group's
        return None if self._popen.returncode is None else exit_reason(self._popen.returncode)

    def send_signal(self, number: int) -> None:
        if self.exit_reason() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._popen.pid, number)

    def kill(self) -> None:
        """End it, and every process that its envs started."""
        if self._popen.returncode is None:
            self._kill_group()
            self._popen.wait()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)


class Ending:
    """The shutdown of one process. Each phase has a time limit, then a signal, then SIGKILL.

    The phases are finishing a request, closing each env, and the interpreter's exit.
    """

    def __init__(self, process: Process, num_envs: int, close_timeout: float, grace: float) -> None:
        self.process = process
        self.num_envs = num_envs
        self.close_timeout, self.grace = close_timeout, grace
        self.env: int | None = None  # `process.closing`, when it was last read
        self.waited = 0.0  # in this phase, or since its signal
        self.signalled = False
        self.unclosed: set[int] = set()

    @property
    def is_closing_an_env(self) -> bool:
        return self.env is not None and self.env < self.num_envs

    def advance(self, seconds: float) -> bool:
        """Count `seconds` against the time limit, and return whether the process still runs."""
        if self.process.exit_reason() is not None:
            return False
        if (closing := self.process.closing) != self.env:
            self.env, self.waited, self.signalled = closing, 0.0, False
        self.waited += seconds
        if not self.signalled:
            if self.waited > (self.close_timeout if self.is_closing_an_env else self.grace):
                self._signal()
        elif self.waited > SIGNAL_SECONDS:
            self.unclosed.update(range(self.env or 0, self.num_envs))
            self.process.kill()
            return False
        return True

    def _signal(self) -> None:
        if self.is_closing_an_env:
            assert self.env is not None
            self.process.send_signal(signal.SIGALRM)
            self.unclosed.add(self.env)
        else:
            self.process.send_signal(signal.SIGTERM)
        self.waited, self.signalled = 0.0, True


def end(endings: Iterable[Ending], seconds: float) -> None:
    """Wait until every process has ended, by itself or by force, for at most `seconds`."""
    running = everyone = list(endings)
    try:
        before = time.monotonic()
        deadline = before + seconds
        while running and before < deadline:
            time.sleep(0.002)
            # A long tick means that the job was suspended, or that workers are queuing for a core.
            tick, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            still = [ending for ending in running if ending.advance(tick)]
            if len(still) < len(running):
                # Workers may be queuing for a core. So each exit restarts the others' time limit.
                for ending in still:
                    if not ending.is_closing_an_env:
                        ending.waited = 0.0
            running = still
    finally:
        for ending in everyone:
            ending.process.kill()


def _environment() -> dict[str, str]:
    """One maths thread a worker, unless the user has set a number."""
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    defaults = dict.fromkeys(("OMP_NUM_THREADS", *_THREAD_CAPS), threads)
    kept = {name: text for name, text in os.environ.items() if not name.startswith(_MPI_PREFIXES)}
    return defaults | {"PYGAME_HIDE_SUPPORT_PROMPT": "1"} | kept
