"""Gathers and sums through shared memory, where all the ranks are on one machine.

gloo hands each message from thread to thread, which on busy cores takes about a millisecond. That
is as long as a small network's gradient step.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.train.ranks.base import Ranks

SLOT_BYTES = 1 << 19
_LINE = 128  # bytes between two ranks' counters, so that each has a cache line to itself
_FOLDER = "/dev/shm"


class SharedExchange:
    """Each rank has two slots, and uses them in turn.

    When it writes one again it has passed a later barrier, so every rank has done with it.
    """

    def __init__(self, memory: NDArray[np.uint8], ranks: Ranks, check: Callable[[], None]) -> None:
        """`check` is called during a long wait, and raises to end it."""
        self.rank, self.count, self.check = ranks.rank, ranks.count, check
        self.turns = memory[: self.count * _LINE].view(np.int64).reshape(self.count, -1)
        self.slots = list(memory[self.count * _LINE :].reshape(2, self.count, SLOT_BYTES))
        self.turn = 0

    @classmethod
    def open(cls, ranks: Ranks, check: Callable[[], None]) -> Self | None:
        """None on every rank, if any cannot map the memory. Its file is gone by the return."""
        with contextlib.ExitStack() as stack:
            path = memory = None
            if not ranks.rank:
                with contextlib.suppress(OSError):
                    folder = _FOLDER if os.path.isdir(_FOLDER) else None
                    file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder))
                    # Written out, so that a lack of room is an error now and no SIGBUS later.
                    file.write(bytes(ranks.count * (_LINE + 2 * SLOT_BYTES)))
                    file.flush()
                    path = file.name
            if path := ranks.broadcast(path):
                with contextlib.suppress(OSError), open(path, "r+b") as opened:
                    memory = _C.map_file(opened.fileno())
            if not all(ranks.gather(memory is not None)) or memory is None:
                return None
        return cls(memory, ranks, check)

    def all_gather(self, own: NDArray[Any]) -> NDArray[Any]:
        """A row for each rank, good until the next call. `own` must fit in a slot."""
        rows = self._next_slots(own)
        rows[self.rank] = own
        self._wait_for_all()
        return rows

    def sum(self, values: NDArray[np.float32], weight: float) -> None:
        """In the ranks' order. Past two ranks, each adds up only some of the columns, for all."""
        most = SLOT_BYTES // values.itemsize
        for start in range(0, len(values), most):
            piece = values[start : start + most]
            rows = self._next_slots(piece)
            np.multiply(piece, np.float32(weight), out=rows[self.rank])
            self._wait_for_all()
            if self.count == 2:
                np.add(rows[0], rows[1], out=piece)
                continue
            low, high = (len(piece) * x // self.count for x in (self.rank, self.rank + 1))
            total, *others = rows[:, low:high]
            for other in others:
                total += other
            self._wait_for_all()
            piece[:] = rows[0]

    def _next_slots(self, like: NDArray[Any]) -> NDArray[Any]:
        self.slots.reverse()
        return self.slots[0].view(like.dtype)[:, : len(like)]

    def _wait_for_all(self) -> None:
        self.turn += 1
        while not _C.reach_barrier(self.turns, self.rank, self.turn):
            self.check()
