"""Finds the job's other ranks, through the store that torchrun's variables name."""

import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from vecenv.errors import InputError, RankError

JOIN_SECONDS = 300
_POLL_SECONDS = 0.02
_STORE_TIMEOUT = timedelta(seconds=60)

# Without torchrun, rank 0 serves the store for as long as it holds a connection. It keeps its
# first, since the others may already be waiting there when it calls `train` again.
_served: dict[tuple[str, int], dist.Store] = {}


def meet() -> tuple[dist.Store, dist.Store, int, int]:
    """Two connections to keys that only this run uses, this rank, and the number of ranks."""
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            return _meet_once(deadline)
        except ValueError as error:
            raise InputError(f"RANK, WORLD_SIZE or MASTER_PORT cannot be used: {error}") from None
        except dist.DistError as error:
            # This rank may have reached the store of rank 0's previous command, just as it ended.
            rank = int(os.environ["RANK"])
            try_again = rank != 0 and isinstance(error, dist.DistNetworkError)
            if not try_again or time.monotonic() > deadline:
                raise RankError(f"rank {rank} could not meet the others: {error}") from None
        time.sleep(_POLL_SECONDS)


def _meet_once(deadline: float) -> tuple[dist.Store, dist.Store, int, int]:
    store, rank, count = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    shared = dist.PrefixStore("vecenv", store)
    if rank:
        prefix = _ask_for_prefix(shared, rank, deadline)
    else:
        _served.setdefault(address, store)
        prefix = _give_prefix(shared, count, deadline)
    second = dist.TCPStore(*address, timeout=_STORE_TIMEOUT)
    return dist.PrefixStore(prefix, store), dist.PrefixStore(prefix, second), rank, count


# The store outlives torchrun's restarts, and its machines count those differently. So each rank
# asks with a new token, and an answer to an old one goes unread.


def _ask_for_prefix(store: dist.Store, rank: int, deadline: float) -> str:
    store.set(f"token/{rank}", token := secrets.token_hex(8))
    while not store.check([token]):
        _pause(deadline, [0])
    prefix = store.get(token).decode()
    store.set(f"{prefix}/{rank}", "")
    return prefix


def _give_prefix(store: dist.Store, count: int, deadline: float) -> str:
    prefix = secrets.token_hex(8)
    while missing := [x for x in range(1, count) if not store.check([f"{prefix}/{x}"])]:
        for key in (f"token/{rank}" for rank in missing):
            if store.check([key]):
                store.set(store.get(key).decode(), prefix)
        _pause(deadline, missing)
    return prefix


def _pause(deadline: float, missing: list[int]) -> None:
    if time.monotonic() > deadline:
        raise RankError(
            f"ranks {missing} did not call train within {JOIN_SECONDS} s. For a run of this "
            "process alone, remove WORLD_SIZE from its environment"
        )
    time.sleep(_POLL_SECONDS)
