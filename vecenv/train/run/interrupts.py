"""Signals that end a run, as exceptions that wait for an update or a save to finish."""

import ctypes
import os
import signal
import threading
from typing import Any, Self

# A hang-up, and the warnings that schedulers send. These end a run only if nothing else has claimed
# them, as nohup or a handler of the user's does.
_IF_UNCLAIMED = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_active: list["Interrupts"] = []


class Interrupts:
    def __init__(self) -> None:
        self.holding = False
        self.waiting: int | None = None  # a signal that came while holding
        self.raised: int | None = None  # a signal whose exception has been raised
        self.previous: dict[int, Any] = {}  # the handlers to put back, by signal

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            _active.append(self)
            for number in (signal.SIGINT, signal.SIGTERM, *filter(_is_unclaimed, _IF_UNCLAIMED)):
                self.previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _active:
            _active.remove(self)
            for number, handler in self.previous.items():
                if signal.getsignal(number) == self._handle:  # a callback may have set its own
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(self) -> None:
        """From now on a first signal waits for `release`. A second is raised at once."""
        self.holding = True

    def release(self) -> None:
        self.holding = False
        if self.waiting:
            self._handle(self.waiting)

    def raise_if_signalled(self) -> None:
        """Like `release`, but it also raises again if an env's code has caught the exception."""
        self.release()
        if self.raised:
            self._handle(self.raised)

    def _handle(self, number: int, _frame: object = None) -> None:
        if self.holding and not self.waiting:
            self.waiting = number
            return
        self.waiting, self.raised = None, number
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def is_stopping() -> bool:
    """Whether a run in this process has had a signal."""
    return any(interrupts.waiting or interrupts.raised for interrupts in _active)


def _is_unclaimed(number: int) -> bool:
    """`signal.getsignal` would miss a handler that was set from C, as `faulthandler`'s is."""
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return not handler_of(number)  # SIG_DFL is the null pointer


def _restore_handlers() -> None:
    """A child that a callback or an env forks is no part of the run."""
    while _active:
        _active[-1].__exit__()


os.register_at_fork(after_in_child=_restore_handlers)
