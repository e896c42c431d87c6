"""Keeps runs in different threads out of each other's torch state."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vecenv.config.formats import RUN_FORMAT

_LOCK = threading.RLock()


class _Threads:
    """Torch's count is each thread's own, but setting it also sets that of threads to come."""

    users = 0  # the `torch_threads` blocks that are open, in all threads
    program = 0  # the count before the first of the present users changed it
    mine = threading.local()  # its `depth` is how many of those blocks are this thread's


def program_threads() -> int:
    """The number of torch threads that this thread would have if no other run were going."""
    with _LOCK:
        own = torch.get_num_threads()
        only_others_use = _Threads.users > 0 and getattr(_Threads.mine, "depth", 0) == 0
        return _Threads.program if only_others_use else own


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    mine = _Threads.mine
    with _LOCK:
        before = program_threads()
        if not _Threads.users:
            _Threads.program = before
        _Threads.users += 1
        mine.depth = getattr(mine, "depth", 0) + 1
        torch.set_num_threads(count)
    try:
        yield
    finally:
        with _LOCK:
            torch.set_num_threads(before)
            _Threads.users -= 1
            mine.depth -= 1


class _OwnGenerator(TorchFunctionMode):
    """Torch's layers take no generator, but the functions that fill them do."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if ("generator" in kwargs and kwargs["generator"] is None) or func is torch.randn:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


@contextlib.contextmanager
def initialising(seed: int, own_modules: bool, run_format: int = RUN_FORMAT) -> Iterator[None]:
    """While a network is built, so that its weights depend on `seed` and on nothing else.

    A user's own modules may draw in any way, so they get the global generator, seeded and locked.
    Up to `run_format` 4 some of their draws were taken from a generator of ours. A module of that
    time is rebuilt in the same way, since it may draw buffers that are not saved.
    """
    with contextlib.ExitStack() as stack:
        if own_modules:
            stack.enter_context(_LOCK)
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        stack.enter_context(torch_threads(1))  # their number changes orthogonal weights' rounding
        if not own_modules or run_format < 5:
            stack.enter_context(_OwnGenerator(seed))
        yield
