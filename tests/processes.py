"""Helpers for tests that run scripts and watch processes."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
# Only a hang should take this long, however busy the machine. It is below pytest's own timeout.
PATIENCE_SECONDS = 270


def launch(*arguments, **options):
    """Start Python in a process group of its own, as a shell would."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, **{"env": environment, "process_group": 0} | pipes | options)


def script(source):
    Path("script.py").write_text(textwrap.dedent(source))
    return launch("script.py")


def finish(process, timeout=PATIENCE_SECONDS):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, out, err


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def kill(pid):
    """Send SIGKILL, and wait until the process has died."""
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not alive(pid))
