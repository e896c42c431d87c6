"""A worker process: the worker, plus a loop that waits."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing import resource_tracker
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.backends.process import files
from vecenv.backends.protocol import Failure, Message
from vecenv.backends.remote import RemoteWorker, Stop, encode, exit_now
from vecenv.machine import reserve_standard_streams

STARTING = -1  # a worker's current env before it has begun to build any
# A scheduler may send these to every process of a job. What they mean is for the parent to decide.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_CACHE_LINE = 64
_ALL_CLOSED = 2**63 - 1
_KEPT_MESSAGE_BYTES = 1 << 20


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
    close_timeout: float

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.control, self.block, self.message_fd, self.wake_fd, self.parent_wake_fd


def control_bytes(num_workers: int) -> int:
    return _C.control_bytes(num_workers) + num_workers * _CACHE_LINE


def current_env(control: NDArray[np.uint8], worker: int) -> NDArray[np.int64]:
    """Where a worker says which env it is in, so that the parent can name one that hangs."""
    return _status(control, worker)[0:1]


def closing_env(control: NDArray[np.uint8], worker: int) -> NDArray[np.int64]:
    """Where a worker says which env it is closing, counted from 1. It is 0 until then."""
    return _status(control, worker)[1:2]


def _status(control: NDArray[np.uint8], worker: int) -> NDArray[np.int64]:
    start = len(control) - (worker + 1) * _CACHE_LINE
    return control[start : start + _CACHE_LINE].view(np.int64)


def main(*values: int) -> None:
    arguments = WorkerArguments(*values)  # type: ignore[arg-type]
    control = _C.map_file(arguments.control)
    closing = closing_env(control, arguments.index)
    _C.start_watchdog(arguments.parent_pid, closing, arguments.close_timeout)
    for fd in arguments.descriptors:
        os.set_inheritable(fd, False)
    _prepare_process()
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
    settings, _ = pickle.loads(files.read(arguments.message_fd, length))
    worker = RemoteWorker(
        arguments.index,
        settings,
        lambda: _C.map_file(arguments.block),
        current_env(control, arguments.index),
    )
    pid = os.getpid()
    os.register_at_fork(after_in_child=_restore_default_handlers)
    ending: BaseException | None = None
    try:
        signal.signal(signal.SIGTERM, _stop_once)
        _serve(worker, channel, arguments.message_fd, length)
        signal.signal(signal.SIGTERM, _ignore)
    except BaseException as error:
        if os.getpid() != pid:  # a process that an env forked
            raise
        signal.signal(signal.SIGTERM, _ignore)
        ending = error
    _close_envs(worker, closing)
    if os.getppid() != arguments.parent_pid:
        os.killpg(pid, signal.SIGKILL)  # nobody else is left to end the envs' children
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if isinstance(ending, Stop):
        signal.raise_signal(signal.SIGTERM)
    if ending:
        exit_now(ending)


def _prepare_process() -> None:
    reserve_standard_streams()
    if sys.stdout:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Outside the terminal's foreground group, these would stop a worker that touches the terminal.
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    for number in USER_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _ignore)
            signal.siginterrupt(number, False)  # an env's system calls carry on
    signal.pthread_sigmask(signal.SIG_UNBLOCK, USER_SIGNALS)
    _stop_tracking_shared_memory()


def _stop_tracking_shared_memory() -> None:
    """A tracker of the worker's own would unlink a SharedMemory that an env only attached to."""

    def unless_shared_memory(track: Callable[[str, str], None], name: str, kind: str) -> None:
        if kind != "shared_memory":
            track(name, kind)

    for function in ("register", "unregister"):
        original = getattr(resource_tracker, function)
        setattr(resource_tracker, function, partial(unless_shared_memory, original))


def _restore_default_handlers() -> None:
    """For a process that an env forks."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in USER_SIGNALS:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def _serve(worker: RemoteWorker, channel: _C.WorkerChannel, message_fd: int, length: int) -> None:
    """Answer requests. The `length` of one is 0 for a step, and negative for the end."""
    wait, reply, step = channel.wait, channel.reply, worker.step

    def run(length: int) -> Message | None:
        _, commands = pickle.loads(files.read(message_fd, length))
        os.ftruncate(message_fd, 0)
        return worker.run(commands)

    large = False  # the file holds a message whose memory is worth giving back
    while length >= 0:
        message = run(length) if length else step()
        if message is None and not large:
            reply(0, False)
        else:
            size = 0 if message is None else files.write(message_fd, encode(message))
            if large:
                os.ftruncate(message_fd, size)
            large = size > _KEPT_MESSAGE_BYTES
            reply(size, type(message) is Failure)
        del message
        length = wait()


def _close_envs(worker: RemoteWorker, closing: NDArray[np.int64]) -> None:
    """The parent sends SIGALRM when an env takes too long, so that the rest are still closed."""
    while worker.envs:
        with contextlib.suppress(Stop, SystemExit):
            signal.signal(signal.SIGALRM, _stop_once)
            closing[0] += 1
            worker.close_next()
            signal.signal(signal.SIGALRM, _ignore)
    signal.signal(signal.SIGALRM, _ignore)
    closing[0] = _ALL_CLOSED


def _stop_once(number: int, _frame: object) -> NoReturn:
    signal.signal(number, _ignore)
    raise Stop


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, this is not passed on to the programs that an env's `close` starts."""
