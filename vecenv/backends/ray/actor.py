"""A worker on another machine. It has a block of its own, and rows travel with its replies."""

import contextlib
import pickle
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vecenv.backends.protocol import Answer, Failure, Message
from vecenv.backends.ray.handshake import Address
from vecenv.backends.ray.link import ActorEnd, Reply
from vecenv.backends.ray.packing import pack_rows
from vecenv.backends.remote import RemoteWorker, encode, exit_now
from vecenv.rows.block import block_bytes


class Host:
    def __init__(self, index: int, settings: bytes, host: str | None) -> None:
        """`host` is the address to listen on for a link, if the parent wants one."""
        self.worker = RemoteWorker(
            index, pickle.loads(settings), self._block, np.zeros(1, np.int64)
        )
        self.link: ActorEnd | None = None
        if host:
            with contextlib.suppress(OSError):  # a node may be known by an address of its router's
                self.link = ActorEnd(host)

    def address(self) -> Address | None:
        return self.link.listener.address if self.link else None

    def serve(self) -> None:
        assert self.link
        with contextlib.suppress(OSError):  # the parent has gone, or will find that this has ended
            self.link.serve(self.worker.rows.actions.nbytes, self.step)

    def _block(self) -> NDArray[np.uint8]:
        # Only the pages of this worker's slice are ever touched.
        return np.zeros(block_bytes(self.worker.spec, self.worker.settings.plan), np.uint8)

    def step(self, actions: bytes) -> Reply:
        self.worker.rows.actions.ravel()[:] = np.frombuffer(actions, np.uint8)
        return self._reply(self.worker.step)

    def run(self, commands: bytes, cleared: bool) -> Reply:
        """`cleared` says that the parent's copy of the rows has no outcome, so ours drops any."""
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
        rows = b"" if isinstance(message, Answer | Failure) else pack_rows(self.worker.rows)
        return b"" if message is None else encode(message), rows
