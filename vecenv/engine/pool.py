"""Keeps track of which workers are busy and which have results, whatever the backend.

Synchronous stepping is the pool whose batch is all the workers. A worker goes round three phases:

    idle ── step or reset ──▶ busy ── its reply ──▶ ready ── recv ──▶ idle

A busy worker is pending in the backend, and a ready one is in `Pool.ready`; no more is stored, as
this is the hot path. restarts.py adds the states of a worker that has died and been replaced.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vecenv import _C
from vecenv.backends.process.backend import Multiprocessing
from vecenv.backends.protocol import Answer, Backend, Command, DeadWorker, Failure, Message
from vecenv.engine.batches import Workers, batch_maker
from vecenv.errors import CallError, VecEnvError, WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Block
from vecenv.rows.infos import Infos, encode_infos, read_infos


class DeadlineError(Exception):
    """The caller's own time limit has passed. The workers go on. Users never see this class."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"the envs have not answered after {seconds:g} s")


class Reset(NamedTuple):
    """One worker's share of a reset."""

    seeds: Mapping[int, int | None]  # an entry for each env that is reset
    command: Command


class Restore(NamedTuple):
    """A snapshot, as the workers take it."""

    commands: Sequence[Command]  # by worker
    order: Sequence[int]  # of the workers, which are then all ready
    for_replacements: Sequence[Command]  # by worker, or none. These restore no rows.


def ask(
    backend: Backend,
    requests: Sequence[Sequence[Command]],
    seconds: float | None = None,
    replace: Callable[[int, WorkerError, Sequence[Command]], None] | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> list[Any]:
    """Give each worker, all idle, its commands and return the answers.

    A WorkerError is raised at once. Any other waits for the rest, so that all are idle again.
    `replace` starts a worker in a dead one's place, and gives it the dead one's commands.
    `meanwhile` is called before the wait begins.
    """
    for worker, commands in enumerate(requests):
        backend.request(worker, commands)
    if meanwhile:
        meanwhile()
    answers: list[Any] = [None] * len(requests)
    errors: dict[int, VecEnvError] = {}
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while pending := backend.pending():
        for worker, message in backend.wait(pending, []):
            if isinstance(message, Answer):
                answers[worker] = message.value
            elif isinstance(message, DeadWorker) and replace:
                replace(worker, message.error, requests[worker])
            elif isinstance(message, Failure | DeadWorker):
                if isinstance(message.error, WorkerError):
                    raise message.error
                errors[worker] = message.error
        if time.monotonic() > deadline and backend.pending():
            raise DeadlineError(seconds)
    if errors:
        raise errors[min(errors)]
    return answers


class Pool:
    def __init__(self, backend: Backend, block: Block, copy: bool) -> None:
        self.backend = backend
        self.plan = plan = backend.settings.plan
        self.block = block
        self.copy = copy
        self.batches = batch_maker(block)
        self.all_workers = tuple(range(plan.num_workers))
        self.worker_rows = [block.rows_of(worker) for worker in self.all_workers]
        self.per_batch = plan.workers_per_batch
        self.synchronous = self.per_batch == plan.num_workers
        self.ready: list[int] = []  # workers whose results no batch has had, longest-ready first
        self.infos: dict[int, list[bytes]] = {}  # the ready workers' encoded infos
        self.step: Callable[[Workers], None] = backend.step
        self.exchange: _C.Exchange[Batch] | None = None

    def recv(self) -> tuple[Batch, Workers]:
        """The rows of the longest-ready workers, in row order."""
        ready, count = self.ready, self.per_batch
        if len(ready) >= count and not self.synchronous:
            self._wait(0)  # so that a failure elsewhere does not wait for its turn
        while len(ready) < count:
            self._wait(count - len(ready))
        workers = self.all_workers if self.synchronous else tuple(sorted(ready[:count]))
        del ready[:count]
        batch = self.batches.make(workers, self.copy)
        if self.infos:
            self._deliver_infos(batch, workers)
        return batch, workers

    def wait_for_batch(self, seconds: float) -> bool:
        """Whether `recv` would return at once, after waiting up to `seconds` for that."""
        deadline = time.monotonic() + seconds
        while len(self.ready) < self.per_batch:
            self._wait(self.per_batch - len(self.ready))
            if time.monotonic() > deadline:
                break
        return len(self.ready) >= self.per_batch

    def wait_for_all(self) -> None:
        """Wait until no worker is busy, and keep their results."""
        while pending := self.backend.pending():
            self._wait(pending)

    def prepare_reset(
        self, seeds: Mapping[int, int | None], options: Mapping[int, dict[str, Any]]
    ) -> dict[int, Reset]:
        """The share of each worker that has an env to reset. This may raise; it changes nothing."""
        shares = zip(self.plan.shares(seeds), self.plan.shares(options), strict=True)
        resets = {}
        for worker, (own_seeds, own_options) in enumerate(shares):
            if own_seeds:
                command = self.backend.serialize(Command("reset", (own_seeds, own_options)))
                resets[worker] = Reset(own_seeds, command)
        return resets

    def reset(self, resets: Mapping[int, Reset]) -> None:
        """Start the resets. Other envs keep their observations, and any outcome not yet seen."""
        self.wait_for_all()
        for worker in self.all_workers:
            if worker not in self.ready:  # so its last outcomes have been delivered
                self.worker_rows[worker].clear_outcomes()
                self.infos.pop(worker, None)
                if worker not in resets:
                    self.ready.append(worker)
        self.ready[:] = [worker for worker in dict.fromkeys(self.ready) if worker not in resets]
        for worker, reset in resets.items():
            if worker in self.infos:
                self._drop_infos(worker, reset.seeds)
            self._start_reset(worker, reset)

    def restore(self, restore: Restore) -> None:
        self.wait_for_all()
        self.ready.clear()
        self.infos.clear()
        for worker, command in enumerate(restore.commands):
            self.backend.request(worker, [command])
        self.wait_for_all()
        self.ready[:] = restore.order

    def call(self, commands: Sequence[Command], seconds: float | None) -> list[Any]:
        """Each worker's answer to its command. No worker may be busy."""
        return ask(self.backend, [[command] for command in commands], seconds)

    def remember_attribute(self, name: str, commands: Sequence[Command]) -> None:
        """Note the commands of a `set_attr`. Only a pool that replaces workers has to."""

    def _start_reset(self, worker: int, reset: Reset) -> None:
        self.backend.request(worker, [reset.command])

    def _wait(self, need: int) -> None:
        for worker, message in self.backend.wait(need, self.ready):
            self._handle(worker, message)

    def _handle(self, worker: int, message: Message) -> None:
        if type(message) is bytes:
            self.infos.setdefault(worker, []).append(message)
        elif isinstance(message, Failure | DeadWorker) and not isinstance(message.error, CallError):
            # An Answer or a CallError can only be left over from a call that Ctrl-C cut short.
            raise message.error

    def _drop_infos(self, worker: int, envs: Mapping[int, Any]) -> None:
        """Forget the undelivered infos of envs that are about to be reset."""
        agents_per_env = self.block.rows_per_worker // self.plan.envs_per_worker
        first_env = self.plan.envs_of(worker)[0]
        infos: Infos = {}
        final_infos: Infos = {}
        for message in self.infos.pop(worker):
            read_infos(message, 0, infos, final_infos)

        def kept(by_row: Infos) -> Infos:
            return {
                row: info
                for row, info in by_row.items()
                if first_env + row // agents_per_env not in envs
            }

        if encoded := encode_infos(kept(infos), kept(final_infos)):
            self.infos[worker] = [encoded]

    def _deliver_infos(self, batch: Batch, workers: Workers) -> None:
        for place, worker in enumerate(workers):
            for message in self.infos.pop(worker, ()):
                first_row = place * self.block.rows_per_worker
                try:
                    read_infos(message, first_row, batch.infos, batch.final_infos)
                except Exception as error:
                    raise WorkerError(
                        f"an info from worker {worker} cannot be unpickled here ({error!r}). "
                        "Remove it, or pass info_keys without it"
                    ) from error


class ProcessPool(Pool):
    """A pool of processes, whose usual step is one call of csrc/ipc/exchange.c each way."""

    backend: Multiprocessing
    exchange: "_C.Exchange[Batch]"

    def __init__(self, backend: Multiprocessing, block: Block, copy: bool) -> None:
        super().__init__(backend, block, copy)
        self.exchange = _C.Exchange(
            backend.channel,
            tuple(backend.message_fds),
            self.batches,
            self.ready,
            self.infos,
            self.per_batch,
            copy,
        )

    def recv(self) -> tuple[Batch, Workers]:
        # C waits only until the backend is due to check that its workers are alive.
        result = self.exchange.recv(self.backend.next_poll - time.monotonic())
        if result is None:
            return super().recv()
        if self.infos:
            self._deliver_infos(*result)
        return result
