"""Several ranks, on torch.distributed: gloo on CPUs, and NCCL where each has a GPU of its own.

The groups are vecenv's own, so a program's default group is left alone.
"""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from vecenv import machine
from vecenv.errors import RankError, VecEnvError
from vecenv.train.ranks.base import Ranks, T
from vecenv.train.ranks.meeting import meet
from vecenv.train.ranks.shared import SLOT_BYTES, SharedExchange
from vecenv.train.ranks.watch import TICK_SECONDS, Watch

# A rank may wait long for another's envs or evaluation. The Watch ends the wait for a dead one.
_TIMEOUT = timedelta(days=7)
_HEADER = 8  # a message's length
_SIGNALLED = "was told to stop"


class _BrokenError(RankError):
    """A collective failed. Leaving `joined` finds out why."""


class _Place(NamedTuple):
    host: str
    pid: int
    started: float
    cores: frozenset[int]

    def process(self) -> psutil.Process | None:
        """If it can be seen from here: containers may share a host's name and not its processes."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.host == socket.gethostname() and abs(process.create_time() - self.started) < 2:
                return process
        return None


class Group(Ranks):
    def __init__(self, store: dist.Store, rank: int, count: int, watch: Watch) -> None:
        self.store, self.rank, self.count, self.watch = store, rank, count, watch
        with self._collective(), _threads_that_wait_their_turn():
            self.gloo: Any = dist.ProcessGroupGloo(store, rank, count, _TIMEOUT)
        self.nccl: Any = None
        self.shared: SharedExchange | None = None
        self.width = 1024  # of each rank's place in a gather, which grows to what is sent
        own = _Place(
            socket.gethostname(), os.getpid(), psutil.Process().create_time(), machine.affinity()
        )
        places = self.gather(own)
        watch.local = {rank: found for rank, x in enumerate(places) if (found := x.process())}
        if len(watch.local) > 1:  # a rank in a container of its own sees no others
            self.local_rank = sum(other < rank for other in watch.local)
        # How many ranks, this one included, run on the same cores.
        self.sharing = sum(places[other].cores == own.cores for other in watch.local)
        if all(self.gather(len(watch.local) == count)):
            self.shared = SharedExchange.open(self, self._check)

    def gather(self, value: T) -> list[T]:
        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        message = (_HEADER + len(pickled)).to_bytes(_HEADER) + pickled
        while True:
            own = np.frombuffer(bytearray(message[: self.width].ljust(self.width)), np.uint8)
            rows = [row.data for row in self._all_gather(own)]
            if (most := max(int.from_bytes(row[:_HEADER]) for row in rows)) <= self.width:
                return [
                    value if rank == self.rank else pickle.loads(row[_HEADER:])
                    for rank, row in enumerate(rows)
                ]
            self.width = 1 << most.bit_length()

    def _all_gather(self, own: Any) -> Any:
        if self.shared and len(own) <= SLOT_BYTES:
            return self.shared.all_gather(own)
        # gloo's own thread writes the rows, which it may not do to a tensor of inference mode.
        with self._collective(), torch.inference_mode(False):
            rows = torch.empty(self.count, len(own), dtype=torch.uint8)
            self.gloo.allgather([list(rows)], [torch.from_numpy(own)]).wait()
        return rows.numpy()

    def broadcast(self, value: T) -> T:
        message = bytearray() if self.rank else bytearray(pickle.dumps(value))
        size = self.gather(len(message))[0]
        data = torch.frombuffer(message or bytearray(size), dtype=torch.uint8)
        with self._collective():
            self.gloo.broadcast([data]).wait()
        return pickle.loads(data.numpy().data) if self.rank else value

    def sum(self, tensor: Tensor, weight: float = 1.0) -> None:
        # gloo takes CUDA tensors, but no others that are not on the CPU.
        own = tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu()
        if self.shared and own.is_cpu:
            self.shared.sum(own.numpy(), weight)
        else:
            own *= weight
            with self._collective():
                (self.nccl or self.gloo).allreduce([own]).wait()
        if own is not tensor:
            tensor.copy_(own)

    def set_device(self, device: torch.device) -> None:
        """NCCL refuses ranks that share a GPU, so those use gloo.

        Only its UUID identifies a GPU: under SLURM or in containers, each rank may call its own
        GPU number 0, and two hosts' names may be one machine. Torch 2.4 gives no UUID.
        """
        gpu = None
        if device.type == "cuda" and dist.is_nccl_available():
            torch.cuda.set_device(device)
            properties = torch.cuda.get_device_properties(device)
            gpu = str(properties.uuid) if hasattr(properties, "uuid") else None
        gpus = self.gather(gpu)
        if None not in gpus and len(set(gpus)) == self.count:
            store = dist.PrefixStore("nccl", self.store)
            self.nccl = dist.ProcessGroupNCCL(
                store, self.rank, self.count, dist.ProcessGroupNCCL.Options()
            )

    def end_nccl(self) -> None:
        """Even in the midst of a collective."""
        if self.nccl:
            method = "abort" if hasattr(self.nccl, "abort") else "_shutdown"  # its older name
            getattr(self.nccl, method)()

    def end_gloo(self) -> None:
        """Wait for its threads. One that frees a tensor while Python exits aborts the process."""
        self.gloo = None

    def _check(self) -> None:
        if self.watch.cause:
            self.watch.noticed = True
            raise _BrokenError(self.watch.cause)

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        self._check()
        try:
            yield
        except RuntimeError as error:
            self.watch.noticed = True
            raise _BrokenError(f"its connection to the others failed: {error}") from None


@contextlib.contextmanager
def joined() -> Iterator[Group]:
    """This process as a rank of its job. If any rank leaves early, all the others raise."""
    store, second, rank, count = meet()
    with contextlib.closing(Watch(second, rank, count)) as watch, _on_sigterm(_exit):
        group = None
        try:
            group = Group(store, rank, count, watch)
            with machine.sharing_cores(group.sharing):
                yield group
            group.gather(None)
            watch.close()
            group.gather(None)  # so that no rank's watch takes another's exit for a death
            group.end_nccl()
            group.end_gloo()
        except BaseException as error:
            watch.noticed = True
            with _on_sigterm(signal.SIG_IGN):  # which torchrun sends once any rank has ended
                blamed = _blame(watch, error)
                if group:
                    group.end_nccl()
            if blamed:
                raise RankError(watch.stopped(blamed)) from None
            raise


def _blame(watch: Watch, error: BaseException) -> str | None:
    """Why this rank must stop, if `error` only follows from another's end. It tells the others."""
    signalled = isinstance(error, KeyboardInterrupt | SystemExit)
    text = error if isinstance(error, VecEnvError) else repr(error)
    own = f"rank {watch.rank} {_SIGNALLED if signalled else f'failed: {text}'}"
    follows = isinstance(error, _BrokenError | SystemExit)
    cause = watch.roll_call() if follows else None
    if not cause:
        cause = watch.announce(own)
    time.sleep(2 * TICK_SECONDS)  # for the others to read it, as the store may end with this rank
    both_signalled = signalled and cause.endswith(_SIGNALLED)  # then no rank is to blame
    if follows and cause != own and not both_signalled:
        return cause
    return None


def _exit(number: int, _frame: object) -> NoReturn:
    raise SystemExit(128 + number)


@contextlib.contextmanager
def _on_sigterm(handler: Callable[[int, Any], Any] | int) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads that start meanwhile do not take a busy core from another when they wake.

    gloo's polling thread spins on a lock that the thread it has pushed aside may hold. On cores
    that are all busy, that makes the mean all-reduce about four times as slow. This only saves
    time, so a job goes on where a sandbox refuses the calls.
    """
    changed = False
    with contextlib.suppress(OSError):
        if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
