"""Says what happened when a port that steps in the trainer's own process hangs or crashes."""

import contextlib
import faulthandler
import os
import signal
import socket
import threading
from collections.abc import Iterator

from vecenv.train.collect.collector import Collector
from vecenv.train.run.interrupts import Interrupts

_PATIENCE_SECONDS = 3.0  # after the second signal
_STDERR = 2
_STUCK = (
    b"vecenv: the run has not answered two signals, so it ends without saving. A native env may "
    b"be stuck: --timeout SECONDS runs the envs in workers, where a hang is an error\n"
)


@contextlib.contextmanager
def watching_ports(interrupts: Interrupts, collector: Collector) -> Iterator[None]:
    """A crash prints where the run was, and a second signal ends a run that is stuck in C."""
    with contextlib.ExitStack() as stack:
        if not faulthandler.is_enabled():
            faulthandler.enable(_STDERR)
            stack.callback(faulthandler.disable)
        if interrupts.previous:  # this is the main thread
            stack.enter_context(_ending_if_stuck(interrupts, collector))
        yield


@contextlib.contextmanager
def _ending_if_stuck(interrupts: Interrupts, collector: Collector) -> Iterator[None]:
    """Python runs no handler while C does, but it writes each signal's number to a socket."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        if (earlier := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(earlier)  # an event loop's, which must keep it
            yield
            return
        pid = os.getpid()
        watcher = threading.Thread(target=_watch, args=(reader, interrupts, collector), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            if os.getpid() == pid:  # a child that a callback forked shares the socket
                writer.shutdown(socket.SHUT_WR)
                watcher.join()


def _watch(reader: socket.socket, interrupts: Interrupts, collector: Collector) -> None:
    numbers: list[int] = []
    while True:
        batches = collector.received
        reader.settimeout(_PATIENCE_SECONDS if len(numbers) >= 2 else None)
        try:
            if not (received := reader.recv(1)):
                return
        except TimeoutError:
            if collector.is_collecting and collector.received == batches:
                os.write(_STDERR, _STUCK)
                os._exit(128 + numbers[-1])
            numbers.clear()
        else:
            numbers += [number for number in received if number in interrupts.previous]
