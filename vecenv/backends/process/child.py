"""A worker process: the worker, plus a loop that waits."""

import os
import pickle
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.backends.process import files
from vecenv.backends.protocol import Command, Failure, Settings
from vecenv.backends.remote import RemoteWorker, encode
from vecenv.backends.worker import Worker

STARTING = -1  # a worker's current env before it has begun to build any
_CACHE_LINE = 64


@dataclass(frozen=True)
class WorkerArguments:
    """What a worker process is started with. Its first five fields are descriptors."""

    control: int
    block: int
    message_fd: int
    wake_fd: int
    parent_wake_fd: int
    index: int
    parent_pid: int
    spin_ns: int
    cores: int
    crowded: bool

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.control, self.block, self.message_fd, self.wake_fd, self.parent_wake_fd


def control_bytes(num_workers: int) -> int:
    return _C.control_bytes(num_workers) + num_workers * _CACHE_LINE


def current_env(control: NDArray[np.uint8], worker: int) -> NDArray[np.int64]:
    """Where a worker says which env it is in, so that the parent can name one that hangs."""
    start = len(control) - (worker + 1) * _CACHE_LINE
    return control[start : start + 8].view(np.int64)


class _Terminated(BaseException):
    """SIGTERM, raised so that it unwinds a stuck env and the others are still closed."""


def main(*values: int) -> None:
    arguments = WorkerArguments(*values)  # type: ignore[arg-type]
    _C.start_watchdog(arguments.parent_pid)
    for fd in arguments.descriptors:
        os.set_inheritable(fd, False)
    control = _C.map_file(arguments.control)
    channel = _C.WorkerChannel(
        control,
        arguments.index,
        arguments.wake_fd,
        arguments.parent_wake_fd,
        arguments.spin_ns,
        arguments.cores,
        arguments.crowded,
    )
    if (length := channel.wait()) < 0:
        return
    settings: Settings
    settings, commands = pickle.loads(files.read(arguments.message_fd, length))
    worker = RemoteWorker(
        arguments.index,
        settings,
        lambda: _C.map_file(arguments.block),
        current_env(control, arguments.index),
    )
    pid = os.getpid()
    signal.signal(signal.SIGTERM, _terminate)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    terminated = False
    try:
        _serve(worker, channel, arguments.message_fd, commands)
    except _Terminated:
        terminated = True
    finally:
        if os.getpid() == pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            worker.close()
    if os.getppid() != arguments.parent_pid:
        os.killpg(pid, signal.SIGKILL)  # nobody else is left to end the envs' children
    if terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _serve(
    worker: Worker, channel: _C.WorkerChannel, message_fd: int, commands: Sequence[Command]
) -> None:
    wait, reply, step = channel.wait, channel.reply, worker.step
    message = worker.run(commands)
    while True:
        if message is None:
            reply(0, False)
        else:
            reply(files.write(message_fd, encode(message)), type(message) is Failure)
        length = wait()
        if length < 0:
            return
        message = worker.run(pickle.loads(files.read(message_fd, length))[1]) if length else step()


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
