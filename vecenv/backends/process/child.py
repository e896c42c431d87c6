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
from vecenv.backends.protocol import Failure, Order, Settings
from vecenv.backends.remote import RemoteWorker, encode
from vecenv.backends.worker import Worker

STARTING = -1  # a worker's current env before it has begun to build any
_CACHE_LINE = 64


@dataclass(frozen=True)
class Wiring:
    """What a worker process is started with. Its first five fields are descriptors."""

    control: int
    block: int
    mailbox: int
    bell: int
    parent_bell: int
    index: int
    parent_pid: int
    spin_ns: int
    cores: int
    crowded: bool

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.control, self.block, self.mailbox, self.bell, self.parent_bell


def control_bytes(num_workers: int) -> int:
    return _C.control_bytes(num_workers) + num_workers * _CACHE_LINE


def current_env(control: NDArray[np.uint8], worker: int) -> NDArray[np.int64]:
    """Where a worker says which env it is in, so that the parent can name one that hangs."""
    start = len(control) - (worker + 1) * _CACHE_LINE
    return control[start : start + 8].view(np.int64)


class _Terminated(BaseException):
    """SIGTERM, raised so that it unwinds a stuck env and the others are still closed."""


def main(*arguments: int) -> None:
    wiring = Wiring(*arguments)  # type: ignore[arg-type]
    _C.start_watchdog(wiring.parent_pid)
    for fd in wiring.descriptors:
        os.set_inheritable(fd, False)
    control = _C.map_file(wiring.control)
    spoke = _C.Spoke(
        control,
        wiring.index,
        wiring.bell,
        wiring.parent_bell,
        wiring.spin_ns,
        wiring.cores,
        wiring.crowded,
    )
    if (length := spoke.wait()) < 0:
        return
    settings: Settings
    settings, orders = pickle.loads(files.read(wiring.mailbox, length))
    worker = RemoteWorker(
        wiring.index,
        settings,
        lambda: _C.map_file(wiring.block),
        current_env(control, wiring.index),
    )
    pid = os.getpid()
    signal.signal(signal.SIGTERM, _terminate)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    terminated = False
    try:
        _serve(worker, spoke, wiring.mailbox, orders)
    except _Terminated:
        terminated = True
    finally:
        if os.getpid() == pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            worker.close()
    if os.getppid() != wiring.parent_pid:
        os.killpg(pid, signal.SIGKILL)  # nobody else is left to end the envs' children
    if terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _serve(worker: Worker, spoke: _C.Spoke, box: int, orders: Sequence[Order]) -> None:
    wait, reply, step = spoke.wait, spoke.reply, worker.step
    mail = worker.run(orders)
    while True:
        if mail is None:
            reply(0, False)
        else:
            reply(files.write(box, encode(mail)), type(mail) is Failure)
        length = wait()
        if length < 0:
            return
        mail = worker.run(pickle.loads(files.read(box, length))[1]) if length else step()


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
