"""Keeps track of which workers are busy and which have results, whatever the backend.

Synchronous stepping is the pool whose batch is all the workers.
"""

import math
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv import _C
from vecenv.backends.protocol import Answer, Backend, Command, DeadWorker, Failure, Message
from vecenv.backends.worker import dumps
from vecenv.engine.restarts import Restarts
from vecenv.errors import CallError, VecEnvError, WaitTimeoutError, WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Buffers, all_rows, worker_rows
from vecenv.rows.plan import Plan

Workers = tuple[int, ...]


def ask(
    backend: Backend,
    requests: Sequence[Sequence[Command]],
    restarts: Restarts | None = None,
    seconds: float | None = None,
) -> list[Any]:
    """Give each worker, all idle, its commands and return the answers.

    A WorkerError is raised at once. Any other waits for the rest, so that all are idle again.
    """
    for worker, commands in enumerate(requests):
        backend.request(worker, commands)
    answers: list[Any] = [None] * len(requests)
    errors: dict[int, VecEnvError] = {}
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while pending := backend.pending():
        for worker, message in backend.wait(pending, []):
            if isinstance(message, Answer):
                answers[worker] = message.value
            elif isinstance(message, DeadWorker) and restarts:
                backend.request(
                    worker, [*restarts.replace(worker, message.error), *requests[worker]]
                )
            elif isinstance(message, Failure | DeadWorker):
                if isinstance(message.error, WorkerError):
                    raise message.error
                errors[worker] = message.error
        if time.monotonic() > deadline and backend.pending():
            raise WaitTimeoutError(f"the envs have not answered after {seconds:g} s")
    if errors:
        raise errors[min(errors)]
    return answers


class Pool:
    def __init__(
        self, backend: Backend, plan: Plan, buffers: Buffers, copy: bool, restarts: Restarts | None
    ) -> None:
        self.backend = backend
        self.plan = plan
        self.copy = copy
        self.restarts = restarts
        self.rows = rows = all_rows(buffers)
        self.worker_rows = [worker_rows(buffers, worker) for worker in range(plan.num_workers)]
        self.per_worker = buffers.obs.shape[1]
        self.per_batch = plan.workers_per_batch
        self.everyone = tuple(range(plan.num_workers))
        self.synchronous = self.per_batch == plan.num_workers
        self.ready: list[int] = []  # workers whose results no batch has had, longest-ready first
        self.infos: dict[int, list[bytes]] = {}  # theirs
        self.resets: dict[int, tuple[Mapping[int, int | None], Command]] = {}  # in flight
        count = len(rows.mask)
        # In the order of Batch's fields.
        self.fields = (
            *(rows.obs, rows.rewards, rows.terminated, rows.truncated, rows.final_obs),
            *(rows.episode_returns, rows.episode_lengths, rows.mask, rows.first),
            *(np.zeros(count, np.bool_), np.arange(count), rows.action_mask),
        )
        self.gather = _C.Gatherer(self.fields[:-1], count, self.per_worker).gather
        self.gather_with_mask = _C.Gatherer(self.fields, count, self.per_worker).gather
        self.has_action_mask = memoryview(rows.has_action_mask)  # type: ignore[arg-type]
        self.views: dict[Workers, tuple[Any, ...]] = {}
        self.step = self._step_with_restarts if restarts else backend.step

    def _step_with_restarts(self, workers: Workers) -> None:
        assert self.restarts
        unreset = self.restarts.unreset.intersection(workers)
        self.backend.step(tuple(worker for worker in workers if worker not in unreset))
        for worker in unreset:
            self.backend.request(worker, [self.restarts.fresh_reset(worker)])

    def plan_reset(
        self, seeds: Mapping[int, int | None], options: Mapping[int, dict[str, Any]]
    ) -> dict[int, tuple[Mapping[int, int | None], Command]]:
        """Each concerned worker's share of a reset. Raises, if at all, before anything changes."""
        shares = zip(self.plan.shares(seeds), self.plan.shares(options), strict=True)
        return {
            worker: (share[0], self.backend.serialize(Command("reset", share)))
            for worker, share in enumerate(shares)
            if share[0]
        }

    def reset(self, shares: Mapping[int, tuple[Mapping[int, int | None], Command]]) -> None:
        """Start the resets. Other envs keep their observations, and any outcome not yet seen."""
        self.settle()
        for worker in self.everyone:
            if worker not in self.ready:
                self.worker_rows[worker].clear_outcomes()
                self.infos.pop(worker, None)
                if worker not in shares:
                    self.ready.append(worker)
        self.ready[:] = [worker for worker in dict.fromkeys(self.ready) if worker not in shares]
        for worker, (seeds, command) in shares.items():
            if worker in self.infos:
                self._drop_infos(worker, seeds)
            commands = [command]
            if self.restarts:
                self.restarts.note_reset(worker, seeds)
                self.resets[worker] = (seeds, command)
                if worker in self.restarts.unreset:
                    commands = self._with_the_rest(worker)
            self.backend.request(worker, commands)

    def _with_the_rest(self, worker: int) -> list[Command]:
        """The commands that reset all of a replacement's envs: the user's reset, if one is due."""
        assert self.restarts
        self.infos.pop(worker, None)
        if worker not in self.resets:
            return [self.restarts.fresh_reset(worker)]
        seeds, command = self.resets[worker]
        return [self.restarts.fresh_reset(worker, but=seeds), command]

    def _drop_infos(self, worker: int, envs: Mapping[int, Any]) -> None:
        """Forget the undelivered infos of envs that are about to be reset."""
        agents_per_env = self.per_worker // self.plan.envs_per_worker
        first_env = self.plan.envs_of(worker)[0]
        found: tuple[dict[int, Any], dict[int, Any]] = ({}, {})
        for message in self.infos.pop(worker):
            _C.read_infos(message, 0, *found, pickle.loads)
        writer = _C.InfoWriter(None, lambda _, value: dumps(value))
        for final, infos in zip((False, True), found, strict=True):
            for row, info in infos.items():
                if first_env + row // agents_per_env not in envs:
                    writer.add(row, info, final)
        if kept := writer.take():
            self.infos[worker] = [kept]

    def settle(self) -> None:
        """Wait for everything in flight, and keep the results."""
        while pending := self.backend.pending():
            self._wait(pending)

    def await_batch(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while len(self.ready) < self.per_batch:
            self._wait(self.per_batch - len(self.ready))
            if time.monotonic() > deadline:
                break
        return len(self.ready) >= self.per_batch

    def _wait(self, need: int) -> None:
        before = len(self.ready)
        for worker, message in self.backend.wait(need, self.ready):
            self._file(worker, message)
        if self.restarts:
            for worker in self.ready[before:]:
                self.restarts.keep(worker)
                self.resets.pop(worker, None)

    def _file(self, worker: int, message: Message) -> None:
        if type(message) is bytes:
            self.infos.setdefault(worker, []).append(message)
        elif isinstance(message, DeadWorker) and self.restarts:
            setup = self.restarts.replace(worker, message.error)
            self.backend.request(worker, setup + self._with_the_rest(worker))
        elif isinstance(message, Failure | DeadWorker) and not isinstance(message.error, CallError):
            # An Answer or a CallError can only be left over from a call that Ctrl-C cut short.
            raise message.error

    def recv(self) -> tuple[Batch, Workers]:
        """The rows of the longest-ready workers, in row order."""
        ready, count = self.ready, self.per_batch
        if len(ready) >= count and not self.synchronous:
            self._wait(0)  # so that a failure elsewhere does not wait for its turn
        while len(ready) < count:
            self._wait(count - len(ready))
        workers = self.everyone if self.synchronous else tuple(sorted(ready[:count]))
        del ready[:count]
        owed = self.restarts is not None and self.restarts.owes(workers)
        masked = self.has_action_mask[0]
        arrays: tuple[Any, ...]
        if self.copy or owed or workers[-1] - workers[0] >= count:
            arrays = self.gather_with_mask(workers) if masked else (*self.gather(workers), None)
        else:
            arrays = self.views.get(workers) or self._view(workers)
            if not masked:
                arrays = (*arrays[:-1], None)
        batch = Batch(*arrays, {}, {})  # type: ignore[call-arg]
        if self.infos:
            self._deliver_infos(batch, workers)
        if owed:
            assert self.restarts
            self.restarts.report(batch, workers)
        return batch, workers

    def _view(self, workers: Workers) -> tuple[Any, ...]:
        span = slice(workers[0] * self.per_worker, (workers[-1] + 1) * self.per_worker)
        self.views[workers] = tuple(field[span] for field in self.fields)
        return self.views[workers]

    def _deliver_infos(self, batch: Batch, workers: Workers) -> None:
        for place, worker in enumerate(workers):
            for message in self.infos.pop(worker, ()):
                offset = place * self.per_worker
                try:
                    _C.read_infos(message, offset, batch.infos, batch.final_infos, pickle.loads)
                except Exception as error:
                    raise WorkerError(
                        f"an info from worker {worker} cannot be unpickled here ({error!r}). "
                        "Remove it, or pass info_keys without it"
                    ) from error
