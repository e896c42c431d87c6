"""A worker on another machine. It has a block of its own, and rows travel with its replies."""

import pickle
from dataclasses import fields

import numpy as np
from numpy.typing import NDArray

from vecenv.backends.protocol import Answer, Failure, Message
from vecenv.backends.remote import RemoteWorker, encode
from vecenv.rows.block import Rows, block_bytes

# Its message, and its rows; each None if there is nothing to send.
Reply = tuple[bytes | None, bytes | None]

_SPECIAL = ("actions", "final_obs", "has_action_mask")
_WHOLE = [field.name for field in fields(Rows) if field.name not in _SPECIAL]


def pack_rows(rows: Rows) -> bytes:
    """All that a worker writes. `final_obs` is zero outside the rows that ended."""
    endings = rows.final_obs[rows.terminated | rows.truncated]
    arrays = (rows.has_action_mask, *(getattr(rows, name) for name in _WHOLE), endings)
    return b"".join(array.tobytes() for array in arrays)


def unpack_rows(packed: bytes, rows: Rows) -> None:
    rows.final_obs[rows.terminated | rows.truncated] = 0
    rows.has_action_mask[0] |= bool(packed[0])
    at = 1
    for name in _WHOLE:
        array = getattr(rows, name)
        array[...] = np.frombuffer(packed, array.dtype, array.size, at).reshape(array.shape)
        at += array.nbytes
    endings = np.frombuffer(packed[at:], rows.obs.dtype).reshape(-1, *rows.obs.shape[1:])
    rows.final_obs[rows.terminated | rows.truncated] = endings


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
        return self._reply(self.worker.step())

    def run(self, commands: bytes, cleared: bool) -> Reply:
        """`cleared` says that the parent's copy of the rows holds no outcome, so nor must ours."""
        if cleared and hasattr(self.worker, "rows"):
            self.worker.rows.clear_outcomes()
        return self._reply(self.worker.run(pickle.loads(commands)))

    def close(self) -> None:
        self.worker.close()

    def _reply(self, message: Message | None) -> Reply:
        # After a call the parent keeps its rows: a replacement's are blank until it is reset.
        rows = None if isinstance(message, Answer | Failure) else pack_rows(self.worker.rows)
        return None if message is None else encode(message), rows
