"""Notices that a rank has gone, and has the others agree on which one it was.

A collective that fails does not say who is missing, and with NCCL or a lost machine it does not
fail at all. So each rank has a thread that counts heartbeats in the job's store, and watches the
count of the rank before it. The first cause that anyone writes there is the job's.
"""

import contextlib
import os
import sys
import threading
import time

import psutil
from torch.distributed import Store

TICK_SECONDS = 0.25
# These are counted in ticks, so that suspending the whole job harms nothing.
SILENT_TICKS = 240  # an env that steps in this process can hold the GIL for long
ROLL_CALL_TICKS = 8  # once something else has already shown that a rank may be gone
GRACE_TICKS = 20  # for the main thread to notice, before the process is ended under it

_NO_STORE = "rank 0, or its torchrun, has ended or cannot be reached"


class Watch:
    def __init__(self, store: Store, rank: int, count: int) -> None:
        self.store, self.rank, self.count = store, rank, count
        self.local: dict[int, psutil.Process] = {}  # the ranks on this machine, once known
        self.cause: str | None = None
        self.noticed = False  # the main thread is on its way out
        self.closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="vecenv ranks", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.closed.set()
        self.thread.join(ROLL_CALL_TICKS * TICK_SECONDS)

    def announce(self, cause: str) -> str:
        """Returns the job's cause, which is this one unless another came first."""
        if self.cause is None:
            with contextlib.suppress(RuntimeError):
                text = cause.encode(errors="backslashreplace").decode()
                cause = self.store.compare_set("cause", "", text).decode()
            self.cause = cause
        return self.cause

    def roll_call(self) -> str | None:
        """The job's cause, or None if every rank is still there."""
        try:
            silent = {rank: self._beats(rank) for rank in range(self.count) if rank != self.rank}
            for _ in range(ROLL_CALL_TICKS):
                if self._find_cause() or not silent:
                    return self.cause
                time.sleep(TICK_SECONDS)
                silent = {rank: x for rank, x in silent.items() if self._beats(rank) == x}
        except RuntimeError:
            return self.announce(_NO_STORE)
        names = " and ".join(f"rank {rank}" for rank in silent)
        return self.announce(f"{names} died or cannot be reached") if silent else None

    def _beats(self, rank: int, more: int = 0) -> int:
        """The rank's count of heartbeats, after adding `more`."""
        return self.store.add(f"beats/{rank}", more)

    def _find_cause(self) -> str | None:
        for rank, process in self.local.items():
            if not _is_alive(process):
                return self.announce(f"rank {rank} (process {process.pid}) died")
        if self.cause is None and self.store.check(["cause"]):
            self.cause = self.store.get("cause").decode()
        return self.cause

    def _run(self) -> None:
        before = (self.rank - 1) % self.count
        last_beats = silence = 0
        try:
            while not self.closed.wait(TICK_SECONDS) and not self._find_cause():
                self._beats(self.rank, 1)
                beats = self._beats(before)
                silence = silence + 1 if beats == last_beats else 0
                last_beats = beats
                if silence >= SILENT_TICKS:
                    self.announce(
                        f"rank {before} has not answered for {silence * TICK_SECONDS:g} s"
                    )
        except RuntimeError:
            self.announce(_NO_STORE)
        for _ in range(GRACE_TICKS):
            if self.closed.wait(TICK_SECONDS) or self.noticed:
                return
        # It is in a collective that will never end. Its workers end when it does.
        print(f"error: {self.stopped(self.cause)}", file=sys.stderr, flush=True)
        os._exit(1)

    def stopped(self, cause: str | None) -> str:
        return f"rank {self.rank} stopped, because {cause}"


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
