"""Replaces lost workers, and reports what their rows lost as a truncation."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv.backends.protocol import Backend, Command
from vecenv.errors import WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Rows
from vecenv.rows.plan import Plan


class _Snapshot(NamedTuple):
    obs: NDArray[Any]
    mask: NDArray[np.bool_]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]


class Restarts:
    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        rows: Sequence[Rows],
        setup: Sequence[Sequence[Command]],
        limit: int,
    ) -> None:
        self.backend = backend
        self.plan = plan
        self.rows = rows
        self.setup = setup
        self.limit = limit
        self.count = 0
        self.attributes: dict[str, Sequence[Command]] = {}  # each name's last set_attr, by worker
        self.seeds: dict[int, int | None] = {}
        # A crash can leave a half-written row, so each worker's last good rows are kept aside.
        self.last_good = [
            _Snapshot(*copy.deepcopy((r.obs, r.mask, r.running_returns, r.running_lengths)))
            for r in rows
        ]
        self.unreset: set[int] = set()  # replaced, with envs that have had no reset yet
        self.unreported: dict[int, _Snapshot] = {}  # replaced, and no batch has said so yet

    def replace(self, worker: int, cause: WorkerError) -> list[Command]:
        """Start a replacement, and return the commands that prepare it for a reset."""
        if self.count == self.limit:
            raise type(cause)(f"{cause}; max_restarts={self.limit} is used up", cause.env_index)
        self.count += 1
        message = f"{cause}; replacing it (restart {self.count} of {self.limit})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.backend.replace(worker)
        self.unreset.add(worker)
        if worker not in self.unreported:
            self.unreported[worker] = copy.deepcopy(self.last_good[worker])
        return [*self.setup[worker], *(commands[worker] for commands in self.attributes.values())]

    def fresh_reset(self, worker: int, but: Mapping[int, Any] | None = None) -> Command:
        """Reset a replacement's envs with seeds that follow from the user's, but repeat none."""
        self.unreset.discard(worker)
        seeds: dict[int, int | None] = {}
        for env in self.plan.envs_of(worker):
            if but is None or env not in but:
                seed = self.seeds.get(env)
                derived = np.random.SeedSequence([seed or 0, env, self.count]).generate_state(1)
                seeds[env] = None if seed is None else int(derived[0] >> 1)
        return self.backend.serialize(Command("reset", (seeds, {})))

    def note_reset(self, worker: int, seeds: Mapping[int, int | None]) -> None:
        """The user has reset these envs, so their old episodes are owed no truncation."""
        self.seeds |= {env: seed for env, seed in seeds.items() if seed is not None}
        envs = self.plan.envs_of(worker)
        for snapshot in filter(None, (self.last_good[worker], self.unreported.get(worker))):
            snapshot.mask.reshape(len(envs), -1)[[env - envs[0] for env in seeds]] = False

    def note_attribute(self, name: str, commands: Sequence[Command]) -> None:
        self.attributes.pop(name, None)
        self.attributes[name] = commands

    def keep(self, worker: int) -> None:
        """The worker has finished a step or a reset, so its rows are whole."""
        rows = self.rows[worker]
        current = (rows.obs, rows.mask, rows.running_returns, rows.running_lengths)
        for kept, values in zip(self.last_good[worker], current, strict=True):
            kept[...] = values

    def owes(self, workers: Sequence[int]) -> bool:
        return any(w in self.unreported and w not in self.unreset for w in workers)

    def report(self, batch: Batch, workers: Sequence[int]) -> None:
        """Write what is owed into a batch of copies."""
        start = 0
        for worker in workers:
            span = slice(start, start := start + len(self.rows[worker].mask))
            if self.owes([worker]):
                lost = self.unreported.pop(worker)
                batch.restarted[span] = True
                batch.truncated[span] = lost.mask
                batch.final_obs[span][lost.mask] = lost.obs[lost.mask]
                batch.episode_returns[span] = lost.returns * lost.mask
                batch.episode_lengths[span] = lost.lengths * lost.mask
