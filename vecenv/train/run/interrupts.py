"""Ctrl-C, SIGTERM and a hang-up as exceptions that wait for an update or a save to finish."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    def __init__(self) -> None:
        self.holding = False
        self.waiting: int | None = None
        self.raised: int | None = None
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self.previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(self) -> None:
        """From now on a first signal waits for `release`. A second is raised at once."""
        self.holding = True

    def release(self) -> None:
        self.holding = False
        if self.waiting:
            self._handle(self.waiting)

    def raise_if_swallowed(self) -> None:
        """The exception may have been raised inside an env's code that catches everything."""
        if self.raised:
            self._handle(self.raised)

    def _handle(self, number: int, _frame: object = None) -> None:
        if self.holding and not self.waiting:
            self.waiting = number
            return
        self.waiting, self.raised = None, number
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
