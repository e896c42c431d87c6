"""A snapshot of native envs: plain data that depends on neither the backend nor the workers."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from vecenv.adapters.native import Identity
from vecenv.backends.protocol import Command
from vecenv.engine.batches import Workers
from vecenv.engine.pool import Pool, Restore
from vecenv.errors import InputError
from vecenv.rows.block import Role, field_names
from vecenv.validation import describe

_ROW_FIELDS = field_names(Role.STATE, Role.OUTCOME, Role.FINAL)


class _Snapshot(msgspec.Struct):
    env: str
    build: str
    settings: str
    owner: str | None  # the only workers that it fits, if a state holds a pointer
    batch_size: int
    order: list[int]  # the envs of the last batch, then those that wait, the longest first
    states: list[bytes]  # by env
    rows: dict[str, bytes]  # by field of the block
    checksum: int = 0

    def computed_checksum(self) -> int:
        checksum = zlib.crc32(repr((self.order, list(map(len, self.states)))).encode())
        for data in (*self.states, *(self.rows.get(name, b"") for name in _ROW_FIELDS)):
            checksum = zlib.crc32(data, checksum)
        return checksum


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()


class Snapshots:
    """No worker may be busy when one of these methods is called."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.plan = pool, pool.plan
        envs: list[Identity] = [env for worker in self._ask("identities") for env in worker]
        self.identity = Identity(
            name=" and ".join(dict.fromkeys(env.name for env in envs)),
            build=_digest([env.build for env in envs]),
            settings=_digest([env.settings for env in envs]),
        )

    def _ask(self, method: str) -> list[Any]:
        command = self.pool.backend.serialize(Command(method))
        return self.pool.call([command] * self.plan.num_workers, None)

    def _owner(self) -> str:
        """A name for the present workers. It changes when one of them is replaced."""
        return " ".join(self._ask("owner"))

    def take(self, last_batch: Workers) -> dict[str, Any]:
        pool, plan, identity = self.pool, self.plan, self.identity
        states, hold_addresses = zip(*self._ask("save_envs"), strict=True)
        snapshot = _Snapshot(
            env=identity.name,
            build=identity.build,
            settings=identity.settings,
            owner=self._owner() if any(hold_addresses) else None,
            batch_size=plan.batch_size,
            order=[env for worker in (*last_batch, *pool.ready) for env in plan.envs_of(worker)],
            states=[state for worker in states for state in worker],
            rows={x: b"".join(getattr(own, x) for own in pool.worker_rows) for x in _ROW_FIELDS},
        )
        snapshot.checksum = snapshot.computed_checksum()
        return msgspec.structs.asdict(snapshot)

    def prepare_restore(self, given: Any) -> Restore:
        """This may raise; it changes nothing."""
        try:
            snapshot = msgspec.convert(given, _Snapshot)
        except msgspec.ValidationError as error:
            raise InputError(
                f"expected what snapshot() gave, got {describe(given)}: {error}"
            ) from None
        if reason := self._why_unfit(snapshot):
            raise InputError(f"the snapshot {reason}")
        plan, serialize = self.plan, self.pool.backend.serialize
        by_env = {
            name: np.frombuffer(snapshot.rows[name], np.uint8).reshape(plan.num_envs, -1)
            for name in _ROW_FIELDS
        }
        whole, without_rows = [], []
        for worker in range(plan.num_workers):
            envs = plan.envs_of(worker)
            own = slice(envs[0], envs[-1] + 1)
            rows = {name: array[own].tobytes() for name, array in by_env.items()}
            whole.append(serialize(Command("restore", (snapshot.states[own], rows))))
            without_rows.append(Command("restore", (snapshot.states[own], {})))
        if snapshot.owner:
            without_rows = []  # its pointers would dangle in a new worker
        return Restore(whole, self._workers_of(snapshot.order), without_rows)

    def _workers_of(self, envs: Sequence[int]) -> list[int]:
        return list(dict.fromkeys(env // self.plan.envs_per_worker for env in envs))

    def _why_unfit(self, snapshot: _Snapshot) -> str | None:
        """Why it cannot be restored here, as the rest of a sentence; None if it can."""
        ours, plan = self.identity, self.plan
        if snapshot.checksum != snapshot.computed_checksum():
            return "is damaged"
        if snapshot.env != ours.name:
            return f"is of another env: {snapshot.env}, and these are {ours.name}"
        if len(snapshot.states) != plan.num_envs:
            return f"holds {len(snapshot.states):,} envs, and there are {plan.num_envs:,} here"
        if snapshot.settings != ours.settings:
            return "is of envs that were made with other arguments, spaces or dropped keys"
        if snapshot.build != ours.build:
            return f"is of another build of {ours.name}: its code has changed"
        if snapshot.owner is not None and snapshot.owner != self._owner():
            return "holds pointers, which mean nothing outside the workers that it was taken of"
        if snapshot.batch_size != plan.batch_size:
            return f"has batch_size={snapshot.batch_size}, and this engine {plan.batch_size}"
        if len(self._workers_of(snapshot.order[: plan.batch_size])) != plan.workers_per_batch:
            return "is of a pool whose last batch is not whole workers here: keep its num_workers"
        return None
