"""Starting, watching and ending worker processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from vecenv.backends.process.child import WorkerArguments
from vecenv.backends.remote import GRACE_SECONDS, import_path

_THREAD_CAPS = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

# Loads the very package that the parent runs, wherever sys.path would find another first.
_BOOT = """\
import importlib.machinery, importlib.util, json, sys
root, sys.path[:], arguments = json.loads(sys.argv.pop())
spec = importlib.machinery.PathFinder.find_spec("vecenv", [root])
spec.loader.exec_module(sys.modules.setdefault("vecenv", importlib.util.module_from_spec(spec)))
from vecenv.backends.process.child import main
main(*arguments)
"""


class Process:
    """A fresh interpreter. It leads a process group, which Ctrl-C at a terminal does not reach."""

    def __init__(self, arguments: WorkerArguments) -> None:
        root = str(Path(__file__).parents[3])
        path = import_path()
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, json.dumps([root, path, astuple(arguments)])],
            stdin=subprocess.DEVNULL,
            pass_fds=arguments.descriptors,
            env=_environment(),
            process_group=0,
        )
        self.pid = self._popen.pid

    def exit_reason(self) -> str | None:
        """How it ended, or None while it runs. It is not reaped, so its group's id stays ours."""
        if self._popen.returncode is not None:
            return "ended"
        try:
            status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return "ended"  # the program ignores SIGCHLD or reaps children itself
        if status is None:
            return None
        if status.si_code == os.CLD_EXITED:
            return f"exited with code {status.si_status}"
        number = status.si_status
        name = signal.Signals(number).name if number in set(signal.Signals) else "unnamed"
        hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
        return f"was killed by signal {number} ({name}){hint}"

    def terminate(self) -> None:
        if self.exit_reason() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        """End it, and every process that its envs started."""
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._popen.wait()


def end(processes: Iterable[Process], *, asked: bool) -> None:
    """End processes: after a grace period if they were `asked` to stop, by SIGTERM, by SIGKILL."""
    processes = list(processes)
    try:
        if asked:
            _wait_for_exits(processes, GRACE_SECONDS[0])
        for process in processes:
            process.terminate()
        _wait_for_exits(processes, GRACE_SECONDS[1])
    finally:
        for process in processes:
            process.kill()


def _wait_for_exits(processes: list[Process], seconds: float) -> None:
    """Wait until all have ended, or `seconds` have passed without one more doing so."""
    deadline = time.monotonic() + seconds
    while processes and time.monotonic() < deadline:
        running = [process for process in processes if process.exit_reason() is None]
        if len(running) < len(processes):
            processes, deadline = running, time.monotonic() + seconds
        else:
            time.sleep(0.002)


def _environment() -> dict[str, str]:
    """One maths thread a worker, unless the user has set a number."""
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    defaults = dict.fromkeys(("OMP_NUM_THREADS", *_THREAD_CAPS), threads)
    return defaults | {"PYGAME_HIDE_SUPPORT_PROMPT": "1"} | dict(os.environ)
