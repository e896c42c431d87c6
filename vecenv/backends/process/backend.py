"""Runs each worker in a process of its own, on this machine, over a shared block."""

import math
import os
import pickle
import time
from collections.abc import Iterable, Sequence

from vecenv import _C
from vecenv.backends.process import child, files, spawn
from vecenv.backends.protocol import Command, DeadWorker, Message, Settings
from vecenv.backends.remote import (
    FINISH_SECONDS,
    SIGNAL_SECONDS,
    STARTUP_SECONDS,
    RemoteBackend,
    decode,
    warn_unclosed,
    worker_name,
)
from vecenv.backends.signals import signals_deferred
from vecenv.errors import InputError, WorkerError, WorkerTimeoutError
from vecenv.machine import reserve_standard_streams, usable_cores
from vecenv.rows.block import Block, block_bytes
from vecenv.rows.spec import SpaceSpec

_POLL_MS = 50  # how often the parent checks that its workers are alive and on time
# Waking a sleeping core can take hundreds of microseconds in a virtual machine. The spin outlasts a
# cheap step and a policy's forward pass, so that neither side sleeps in a steady loop.
_SPIN_NS = 2_000_000


class Multiprocessing(RemoteBackend):
    def __init__(self, settings: Settings, timeout: float | None) -> None:
        super().__init__(timeout, same_machine=True)
        self.settings = settings
        self.launcher = spawn.Launcher()
        count, cores = settings.plan.num_workers, usable_cores()
        self.cores = cores
        self.crowded = count >= cores  # the parent needs a core too
        self.startup_seconds = STARTUP_SECONDS * math.ceil(count / cores)
        self.descriptors: list[int] = []
        self.processes: dict[int, spawn.Process] = {}
        # For a worker that is building envs: the last one it was seen in, and since when.
        self.starting: dict[int, tuple[int, float]] = {}
        self.leaving: dict[int, float] = {}  # since when it has been closing its envs unasked
        self.next_poll = 0.0
        self.channel: _C.ParentChannel
        try:
            reserve_standard_streams()
            self._open_channel(count)
            for worker in range(count):
                self.replace(worker)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise InputError(
                    f"cannot start {count} workers, which need three descriptors each: {error}"
                ) from error
            raise

    def _open_channel(self, count: int) -> None:
        # The parent keeps both ends of each pipe: no write can raise SIGPIPE, and a replacement
        # takes over the same ones.
        self.control_fd, self.block_fd = self._file("control"), self._file("block")
        os.ftruncate(self.control_fd, child.control_bytes(count))
        self.control = _C.map_file(self.control_fd)
        self.message_fds = [self._file("message") for _ in range(count)]
        self.parent_pipe, *self.worker_pipes = (self._pipe() for _ in range(count + 1))
        wake_fds = tuple(write_end for _, write_end in self.worker_pipes)
        self.channel = _C.ParentChannel(
            self.control, self.parent_pipe[0], wake_fds, _SPIN_NS, self.cores, self.crowded
        )

    def _file(self, name: str) -> int:
        self.descriptors.append(files.anonymous_file(name))
        return self.descriptors[-1]

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        self.descriptors += ends
        for end in ends:
            os.set_blocking(end, False)
        return ends

    def allocate(self, spec: SpaceSpec) -> Block:
        os.ftruncate(self.block_fd, block_bytes(spec, self.settings.plan))
        return Block(_C.map_file(self.block_fd), spec, self.settings.plan)

    def step(self, workers: tuple[int, ...]) -> None:
        self.channel.post(workers, 0)  # a request of no bytes is a step

    def request(self, worker: int, commands: Sequence[Command]) -> None:
        message = pickle.dumps((self.settings, commands))
        self.channel.post((worker,), files.write(self.message_fds[worker], message))

    def wait(self, need: int, ready: list[int]) -> Sequence[tuple[int, Message]]:
        sizes = self.channel.wait(need, ready, _POLL_MS)
        messages = [(worker, self._read(worker, size)) for worker, size in sizes] if sizes else []
        if self.starting:
            self.starting = {
                w: self.starting[w] for w in self.channel.pending() if w in self.starting
            }
        # By the clock, not only when a wait times out: in a pool, other workers keep waits short.
        if (now := time.monotonic()) > self.next_poll:
            self.next_poll = now + _POLL_MS / 1000
            messages += self._dead_workers()
        return messages

    def pending(self) -> int:
        return len(self.channel.pending())

    def _read(self, worker: int, length: int) -> Message:
        return decode(files.read(self.message_fds[worker], length), worker)

    def _dead_workers(self) -> list[tuple[int, Message]]:
        dead: list[tuple[int, Message]] = []
        # In this order, so that a suspension that the waits include is also noted as a pause.
        waits, now = self.channel.pending(), time.monotonic()
        self.pauses.note(now)
        for worker, waited in waits.items():
            if waited and (error := self._death_or_timeout(worker, waited, now)):
                # An env that is stuck may be stuck in `close` too, and the error must not wait.
                self._end([worker], grace=0, seconds=SIGNAL_SECONDS)
                self.channel.forget(worker)
                dead.append((worker, DeadWorker(error)))
        return dead

    def _death_or_timeout(self, worker: int, waited: float, now: float) -> WorkerError | None:
        current = self._current_env(worker)
        envs = self.settings.plan.envs_of(worker)
        env = None if current == child.STARTING else envs[0] + current
        who = worker_name(self.settings.plan, worker)
        process = self.processes[worker]
        if reason := process.exit_reason():
            where = "while starting" if env is None else f"in or after env {env}"
            return WorkerError(f"{who} {reason}, {where}", env)
        if process.closing is None:
            self.leaving.pop(worker, None)
        elif now - self.leaving.setdefault(worker, now) > FINISH_SECONDS:
            return WorkerError(f"{who} is exiting, after sys.exit or SIGTERM in env {env}", env)
        if self.timeout is None or worker in self.leaving:
            return None
        allowance = 0.0
        if worker in self.starting:
            if self.starting[worker][0] != current:
                self.starting[worker] = (current, now)
            # The clock starts again for each env that is built.
            waited = min(waited, now - self.starting[worker][1])
            allowance = self.startup_seconds
        waited -= self.pauses.since(now - waited) + allowance
        if waited <= self.timeout:
            return None
        where = "starting" if env is None else f"in env {env}"
        return WorkerTimeoutError(f"{who} timed out {where}, with timeout={self.timeout:g}", env)

    def replace(self, worker: int) -> None:
        child.current_env(self.control, worker)[0] = child.STARTING
        closing = child.closing_env(self.control, worker)
        closing[0] = 0
        self.leaving.pop(worker, None)
        self.starting[worker] = (child.STARTING, time.monotonic())
        arguments = child.WorkerArguments(
            control=self.control_fd,
            block=self.block_fd,
            message_fd=self.message_fds[worker],
            wake_fd=self.worker_pipes[worker][0],
            parent_wake_fd=self.parent_pipe[1],
            index=worker,
            parent_pid=os.getpid(),
            spin_ns=_SPIN_NS,
            cores=self.cores,
            crowded=self.crowded,
            close_timeout=self.settings.close_timeout,
        )
        with signals_deferred():
            self.processes[worker] = spawn.Process(self.launcher.launch(arguments), closing)

    def _end(self, workers: Iterable[int], grace: float, seconds: float) -> list[int]:
        """End the workers, and return the envs whose `close` was cut short or never called."""
        envs_of, close_timeout = self.settings.plan.envs_of, self.settings.close_timeout
        endings = {
            w: spawn.Ending(self.processes[w], len(envs_of(w)), close_timeout, grace)
            for w in workers
        }
        spawn.end(endings.values(), seconds)
        return [envs_of(w)[at] for w, ending in endings.items() for at in sorted(ending.unclosed)]

    def close(self) -> None:
        unclosed: list[int] = []
        try:
            if self.processes:
                self.channel.stop()
                # A worker that is still starting has built no env, so none of its envs is lost.
                unbuilt = [w for w in self.processes if self._current_env(w) == child.STARTING]
                unclosed = self._end(self.processes, FINISH_SECONDS, math.inf)
                per_worker = self.settings.plan.envs_per_worker
                unclosed = [env for env in unclosed if env // per_worker not in unbuilt]
        finally:
            self.processes = {}
            while self.descriptors:
                os.close(self.descriptors.pop())
            for mapped in ("channel", "control"):
                vars(self).pop(mapped, None)
        warn_unclosed(unclosed, self.settings.close_timeout)

    def _current_env(self, worker: int) -> int:
        return int(child.current_env(self.control, worker)[0])
