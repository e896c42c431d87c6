"""How envs are split among workers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from vecenv.errors import InputError
from vecenv.validation import require_int

MAX_ENVS = 1 << 20
MAX_WORKERS = 1024

Value = TypeVar("Value")


@dataclass(frozen=True)
class Plan:
    num_envs: int
    envs_per_worker: int
    batch_size: int

    @property
    def num_workers(self) -> int:
        return math.ceil(self.num_envs / self.envs_per_worker)

    @property
    def workers_per_batch(self) -> int:
        return math.ceil(self.batch_size / self.envs_per_worker)

    def envs_of(self, worker: int) -> range:
        start = worker * self.envs_per_worker
        return range(start, min(start + self.envs_per_worker, self.num_envs))

    def shares(self, by_env: Mapping[int, Value]) -> list[dict[int, Value]]:
        """Each worker's entries, in the order of their envs."""
        shares: list[dict[int, Value]] = [{} for _ in range(self.num_workers)]
        for env in sorted(by_env):
            shares[env // self.envs_per_worker][env] = by_env[env]
        return shares


def split(num_envs: int, num_workers: int | None, batch_size: int | None, cores: int) -> Plan:
    batch = num_envs if batch_size is None else require_int("batch_size", batch_size)
    if batch > num_envs:
        raise InputError(f"batch_size={batch} is more than num_envs={num_envs}")
    if num_workers is not None:
        num_workers = require_int("num_workers", num_workers)
    if batch == num_envs:
        per_worker = math.ceil(num_envs / (num_workers or cores))
    else:
        per_worker = _envs_per_pool_worker(num_envs, num_workers, batch, cores)
    plan = Plan(num_envs, per_worker, batch)
    if plan.num_workers > MAX_WORKERS:
        raise InputError(
            f"num_envs={num_envs}, num_workers={num_workers} and batch_size={batch_size} come to "
            f"{plan.num_workers:,} workers; the limit is {MAX_WORKERS:,}"
        )
    return plan


def _envs_per_pool_worker(num_envs: int, num_workers: int | None, batch: int, cores: int) -> int:
    """Envs for each worker of a pool. Its workers are equal, and a batch holds whole ones."""
    common = math.gcd(num_envs, batch)
    # The numbers of workers that would do, from the fewest to the most.
    counts = [num_envs // share for share in range(common, 0, -1) if common % share == 0]
    if num_workers is None:
        return num_envs // max((n for n in counts if n <= cores), default=counts[0])
    share = math.ceil(num_envs / num_workers)
    if common % share:
        fewer = [n for n in counts if n < num_workers]
        more = [n for n in counts if n > num_workers]
        nearest = fewer[-1:] + more[:1]
        raise InputError(
            f"a pool needs equal workers and a batch of whole ones, but num_workers={num_workers} "
            f"gives each {share} of num_envs={num_envs}, with batch_size={batch}. "
            f"Use num_workers={' or '.join(map(str, nearest))}, or leave it out"
        )
    return share
