"""Keeps Ctrl-C out of work that must not stop half way."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers, any of which may raise, run only after the `with` statement."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    current = {number: signal.getsignal(number) for number in signal.valid_signals()}
    handlers = {number: handler for number, handler in current.items() if callable(handler)}
    arrived: list[tuple[Any, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append((number, frame)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
