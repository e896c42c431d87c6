"""Keeps Ctrl-C out of work that must not stop half way."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers, any of which may raise, run only once the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {n: h for n in signal.valid_signals() if callable(h := signal.getsignal(n))}
    arrived: list[tuple[Any, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *both: arrived.append(both))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
