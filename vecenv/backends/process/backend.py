"""Runs each worker in a process of its own, on this machine, over a shared block."""

import math
import os
import pickle
import time
from collections.abc import Sequence

from vecenv import _C
from vecenv.backends.process import child, files, spawn
from vecenv.backends.protocol import Loss, Mail, Order, Settings
from vecenv.backends.remote import STARTUP_SECONDS, RemoteBackend, decode, worker_name
from vecenv.errors import InputError, WorkerError, WorkerTimeoutError
from vecenv.machine import usable_cores
from vecenv.rows.block import Buffers, block_bytes
from vecenv.rows.spec import Contract

_LOOK_MS = 50  # how often the parent checks that its workers are alive and on time
# Waking a sleeping core can take hundreds of microseconds in a virtual machine. The spin outlasts a
# cheap step and a policy's forward pass, so that neither side sleeps in a steady loop.
_SPIN_NS = 2_000_000


class Multiprocessing(RemoteBackend):
    def __init__(self, settings: Settings, timeout: float | None) -> None:
        self.settings = settings
        self.timeout = timeout
        count, cores = settings.plan.num_workers, usable_cores()
        self.cores, self.crowded = cores, count >= cores  # the parent needs a core too
        self.startup_seconds = STARTUP_SECONDS * math.ceil(count / cores)
        self.descriptors: list[int] = []
        self.processes: dict[int, spawn.Process] = {}
        # For a worker that is building envs: the last one it was seen in, and since when.
        self.starting: dict[int, tuple[int, float]] = {}
        self.next_look = 0.0
        self.hub: _C.Hub
        try:
            self._wire(count)
            for worker in range(count):
                self.replace(worker)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise InputError(
                    f"cannot start {count} workers, which need three descriptors each: {error}"
                ) from error
            raise

    def _wire(self, count: int) -> None:
        # The parent keeps both ends of each pipe: no write can raise SIGPIPE, and a replacement
        # takes over the same ones.
        self.control_fd, self.block_fd = self._file("control"), self._file("block")
        os.ftruncate(self.control_fd, child.control_bytes(count))
        self.control = _C.map_file(self.control_fd)
        self.mailboxes = [self._file("mail") for _ in range(count)]
        self.bell, *self.worker_bells = (self._pipe() for _ in range(count + 1))
        rings = tuple(write_end for _, write_end in self.worker_bells)
        self.hub = _C.Hub(self.control, self.bell[0], rings, _SPIN_NS, self.cores, self.crowded)

    def _file(self, name: str) -> int:
        self.descriptors.append(files.anonymous_file(name))
        return self.descriptors[-1]

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        self.descriptors += ends
        for end in ends:
            os.set_blocking(end, False)
        return ends

    def allocate(self, contract: Contract) -> Buffers:
        os.ftruncate(self.block_fd, block_bytes(contract, self.settings.plan))
        return Buffers(_C.map_file(self.block_fd), contract, self.settings.plan)

    def step(self, workers: tuple[int, ...]) -> None:
        self.hub.post(workers, 0)

    def request(self, worker: int, orders: Sequence[Order]) -> None:
        message = pickle.dumps((self.settings, orders))
        self.hub.post((worker,), files.write(self.mailboxes[worker], message))

    def wait(self, need: int, ready: list[int]) -> Sequence[tuple[int, Mail]]:
        letters = self.hub.wait(need, ready, _LOOK_MS)
        mail = [(worker, self._open(worker, size)) for worker, size in letters] if letters else []
        if self.starting:
            self.starting = {w: self.starting[w] for w in self.hub.pending() if w in self.starting}
        # By the clock, not after a fruitless wait: in a pool the others may keep every wait short.
        if (now := time.monotonic()) > self.next_look:
            self.next_look = now + _LOOK_MS / 1000
            mail += self._losses(now)
        return mail

    def pending(self) -> int:
        return len(self.hub.pending())

    def _open(self, worker: int, length: int) -> Mail:
        return decode(files.read(self.mailboxes[worker], length), worker)

    def _losses(self, now: float) -> list[tuple[int, Mail]]:
        losses: list[tuple[int, Mail]] = []
        for worker, waited in self.hub.pending().items():
            if waited and (error := self._fault(worker, waited, now)):
                spawn.end([self.processes[worker]], asked=False)
                self.hub.forget(worker)
                losses.append((worker, Loss(error)))
        return losses

    def _fault(self, worker: int, waited: float, now: float) -> WorkerError | None:
        current = int(child.current_env(self.control, worker)[0])
        envs = self.settings.plan.envs_of(worker)
        env = None if current == child.STARTING else envs[0] + current
        who = worker_name(self.settings.plan, worker)
        if death := self.processes[worker].death():
            where = "while starting" if env is None else f"in or after env {env}"
            return WorkerError(f"{who} {death}, {where}", env)
        if self.timeout is None:
            return None
        if worker in self.starting:
            if self.starting[worker][0] != current:
                self.starting[worker] = (current, now)
            waited = min(waited, now - self.starting[worker][1]) - self.startup_seconds
        if waited <= self.timeout:
            return None
        where = "starting" if env is None else f"in env {env}"
        return WorkerTimeoutError(f"{who} timed out {where}, with timeout={self.timeout:g}", env)

    def replace(self, worker: int) -> None:
        child.current_env(self.control, worker)[0] = child.STARTING
        self.starting[worker] = (child.STARTING, time.monotonic())
        wiring = child.Wiring(
            control=self.control_fd,
            block=self.block_fd,
            mailbox=self.mailboxes[worker],
            bell=self.worker_bells[worker][0],
            parent_bell=self.bell[1],
            index=worker,
            parent_pid=os.getpid(),
            spin_ns=_SPIN_NS,
            cores=self.cores,
            crowded=self.crowded,
        )
        self.processes[worker] = spawn.Process(wiring)

    def close(self) -> None:
        try:
            if self.processes:
                self.hub.stop()
                spawn.end(self.processes.values(), asked=True)
        finally:
            self.processes = {}
            while self.descriptors:
                os.close(self.descriptors.pop())
            for mapped in ("hub", "control"):
                vars(self).pop(mapped, None)
