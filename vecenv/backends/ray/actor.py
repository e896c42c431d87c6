"""A worker on another machine. It has a block of its own, and rows travel with its replies."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.backends.protocol import Answer, Failure, Message
from vecenv.backends.remote import RemoteWorker, encode, exit_now
from vecenv.rows.block import Role, Rows, block_bytes, field_names

# Its message, and its rows; each None if there is nothing to send.
Reply = tuple[bytes | None, bytes | None]

_FLAGS = field_names(Role.FLAG)
_EVERY_ROW = field_names(Role.STATE, Role.OUTCOME)
_DONE_ROWS = field_names(Role.FINAL)


def pack_rows(rows: Rows) -> bytes:
    """All that a worker writes."""
    done = rows.terminated | rows.truncated
    arrays = [getattr(rows, name) for name in _FLAGS + _EVERY_ROW]
    arrays += [getattr(rows, name)[done] for name in _DONE_ROWS]
    return b"".join(array.tobytes() for array in arrays)


def unpack_rows(packed: bytes, rows: Rows) -> None:
    offset = 0

    def read(field: NDArray[Any], count: int) -> NDArray[Any]:
        nonlocal offset
        values = np.ndarray((count, *field.shape[1:]), field.dtype, packed, offset)
        offset += values.nbytes
        return values

    was_done = rows.terminated | rows.truncated
    for name in _FLAGS:
        field = getattr(rows, name)
        field |= read(field, 1)
    for name in _EVERY_ROW:
        field = getattr(rows, name)
        field[...] = read(field, len(field))
    done = rows.terminated | rows.truncated
    for name in _DONE_ROWS:
        field = getattr(rows, name)
        field[was_done] = 0
        field[done] = read(field, int(np.count_nonzero(done)))


class Host:
    def __init__(self, index: int, settings: bytes) -> None:
        self.worker = RemoteWorker(
            index, pickle.loads(settings), self._block, np.zeros(1, np.int64)
        )

    def _block(self) -> NDArray[np.uint8]:
        # Only the pages of this worker's slice are ever touched.
        return np.zeros(block_bytes(self.worker.spec, self.worker.settings.plan), np.uint8)

    def step(self, actions: bytes) -> Reply:
        self.worker.rows.actions.ravel()[:] = np.frombuffer(actions, np.uint8)
        return self._reply(self.worker.step)

    def run(self, commands: bytes, cleared: bool) -> Reply:
        """`cleared` says that the parent's copy of the rows holds no outcome, so nor must ours."""
        if cleared and hasattr(self.worker, "rows"):
            self.worker.rows.clear_outcomes()
        return self._reply(lambda: self.worker.run(pickle.loads(commands)))

    def count_open(self) -> int:
        return len(self.worker.envs)

    def close_next(self) -> int:
        self.worker.close_next()
        return self.count_open()

    def _reply(self, job: Callable[[], Message | None]) -> Reply:
        try:
            message = job()
        except SystemExit as error:
            exit_now(error)
        # After a call the parent keeps its rows: a replacement's are blank until it is reset.
        rows = None if isinstance(message, Answer | Failure) else pack_rows(self.worker.rows)
        return None if message is None else encode(message), rows
