"""A pool that replaces dead workers, and reports their unfinished episodes as truncated.

Beside its phase in pool.py (idle, busy or ready), each worker has a WorkerState:

    from      event                          to        what is done
    any       it dies or times out           REPLACED  a new worker builds the envs
    REPLACED  its next step or reset is due  RESET     all its envs are reset, in place of a step
    RESET     a batch has its rows           RUNNING   they are marked truncated and `restarted`

A worker that dies in a step or a reset goes on to RESET at once. One that dies in a `call` stays
REPLACED, and its rows of the block keep what the dead worker last wrote.
"""

import copy
import enum
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv.backends.protocol import Backend, Command, DeadWorker, Message
from vecenv.backends.signals import signals_deferred
from vecenv.engine.batches import Workers
from vecenv.engine.pool import Pool, Reset, Restore, ask
from vecenv.errors import WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Block, Rows


class WorkerState(enum.Enum):
    RUNNING = enum.auto()
    REPLACED = enum.auto()  # its envs are new, and have not been reset
    RESET = enum.auto()  # they have; the old episodes' truncation is pending


class _LastRows(NamedTuple):
    """What it takes to report a worker's episodes as truncated."""

    obs: NDArray[Any]
    mask: NDArray[np.bool_]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]

    @classmethod
    def view(cls, rows: Rows) -> "_LastRows":
        return cls(rows.obs, rows.mask, rows.running_returns, rows.running_lengths)


class RestartingPool(Pool):
    def __init__(
        self,
        backend: Backend,
        block: Block,
        copy_batches: bool,
        setup: Sequence[Sequence[Command]],
        max_restarts: int,
    ) -> None:
        """`setup` has, for each worker, the commands that build its envs and bind them."""
        super().__init__(backend, block, copy_batches)
        # Pool's attribute would hide the method `step`. Storing the method in it instead would make
        # a reference cycle, which would keep the block alive.
        del self.step
        self.setup = setup
        self.max_restarts = max_restarts
        self.restarts = 0
        self.states = [WorkerState.RUNNING for _ in self.all_workers]
        self.attributes: dict[str, Sequence[Command]] = {}  # each name's last set_attr, by worker
        self.seeds: dict[int, int] = {}  # the user's last, by env
        self.resets: dict[int, Reset] = {}  # in flight, to be repeated on a replacement
        # A crash can leave a half-written row, so each worker's last good rows are kept aside.
        self.last_good = [copy.deepcopy(_LastRows.view(rows)) for rows in self.worker_rows]
        self.truncations: dict[int, _LastRows] = {}  # for each worker that is not RUNNING

    def recv(self) -> tuple[Batch, Workers]:
        batch, workers = super().recv()
        if self.truncations and any(self.states[w] is WorkerState.RESET for w in workers):
            batch = self._with_truncations(batch, workers)
        return batch, workers

    def call(self, commands: Sequence[Command], seconds: float | None) -> list[Any]:
        return ask(self.backend, [[command] for command in commands], seconds, self._replace)

    def restore(self, restore: Restore) -> None:
        self.wait_for_all()
        self.states = [WorkerState.RUNNING for _ in self.all_workers]
        self.truncations.clear()
        if restore.for_replacements:
            # A snapshot holds the envs' parameters, so it takes the place of any set_attr.
            commands = list(map(self.backend.serialize, restore.for_replacements))
            self.remember_attribute("all the parameters of a snapshot", commands)
        super().restore(restore)

    def remember_attribute(self, name: str, commands: Sequence[Command]) -> None:
        self.attributes.pop(name, None)  # so that they are repeated in the order they were set
        self.attributes[name] = commands

    def step(self, workers: Workers) -> None:
        replaced = [worker for worker in workers if self.states[worker] is WorkerState.REPLACED]
        self.backend.step(tuple(worker for worker in workers if worker not in replaced))
        for worker in replaced:
            self._reset_now(worker)

    def _reset_now(self, worker: int) -> None:
        with signals_deferred():
            self.backend.request(worker, self._reset_replacement(worker))

    def _start_reset(self, worker: int, reset: Reset) -> None:
        self.seeds |= {env: seed for env, seed in reset.seeds.items() if seed is not None}
        self.resets[worker] = reset
        # The user has ended these envs' episodes, so no truncation is reported for them.
        envs = self.plan.envs_of(worker)
        for kept in filter(None, (self.last_good[worker], self.truncations.get(worker))):
            kept.mask.reshape(len(envs), -1)[[env - envs[0] for env in reset.seeds]] = False
        if self.states[worker] is WorkerState.REPLACED:
            self._reset_now(worker)
        else:
            super()._start_reset(worker, reset)

    def _wait(self, need: int) -> None:
        before = len(self.ready)
        super()._wait(need)
        for worker in self.ready[before:]:
            self.resets.pop(worker, None)
            current = _LastRows.view(self.worker_rows[worker])
            for kept, values in zip(self.last_good[worker], current, strict=True):
                kept[...] = values

    def _handle(self, worker: int, message: Message) -> None:
        if isinstance(message, DeadWorker):
            self._replace(worker, message.error)
        else:
            super()._handle(worker, message)

    def _replace(self, worker: int, cause: WorkerError, call: Sequence[Command] = ()) -> None:
        """Start a new worker. It repeats the `call` in which the old one died, or else is reset."""
        limit = self.max_restarts
        if self.restarts == limit:
            raise type(cause)(f"{cause}; max_restarts={limit} is used up", cause.env_index)
        self.restarts += 1
        message = f"{cause}; replacing it (restart {self.restarts} of {limit})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        attributes = (commands[worker] for commands in self.attributes.values())
        setup = [*self.setup[worker], *attributes]
        with signals_deferred():  # a worker that has had no setup can answer nothing
            self.backend.replace(worker)
            if self.states[worker] is WorkerState.RUNNING:
                self.truncations[worker] = copy.deepcopy(self.last_good[worker])
            self.states[worker] = WorkerState.REPLACED
            self.backend.request(worker, [*setup, *(call or self._reset_replacement(worker))])

    def _reset_replacement(self, worker: int) -> list[Command]:
        """Mark it RESET, and return commands that reset all its envs. A user's reset comes last."""
        self.states[worker] = WorkerState.RESET
        self.infos.pop(worker, None)
        asked = self.resets.get(worker)
        others = [env for env in self.plan.envs_of(worker) if not asked or env not in asked.seeds]
        seeds = {env: self._new_seed(env) for env in others}
        reset = self.backend.serialize(Command("reset", (seeds, {})))
        return [reset, asked.command] if asked else [reset]

    def _new_seed(self, env: int) -> int | None:
        """A seed that follows from the user's, but replays no episode."""
        if env not in self.seeds:
            return None
        sequence = np.random.SeedSequence([self.seeds[env], env, self.restarts])
        return int(sequence.generate_state(1)[0] >> 1)

    def _with_truncations(self, original: Batch, workers: Workers) -> Batch:
        """The batch with the rows of RESET workers truncated. Those workers become RUNNING.

        It is a copy, as `original` may view the block.
        """
        batch = self.batches.make(workers, True)
        batch.infos, batch.final_infos = original.infos, original.final_infos
        for place, worker in enumerate(workers):
            if self.states[worker] is WorkerState.RESET:
                self.states[worker] = WorkerState.RUNNING
                lost = self.truncations.pop(worker)
                start = place * self.block.rows_per_worker
                span = slice(start, start + len(lost.mask))
                batch.restarted[span] = True
                batch.truncated[span] = lost.mask
                batch.final_obs[span][lost.mask] = lost.obs[lost.mask]
                batch.episode_returns[span] = lost.returns * lost.mask
                batch.episode_lengths[span] = lost.lengths * lost.mask
        return batch
