"""Finds the job's other ranks, through the store that torchrun's variables name."""

import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from vecenv.errors import InputError, RankError

JOIN_SECONDS = 300
_STORE_TIMEOUT = timedelta(seconds=60)


def meet() -> tuple[dist.Store, dist.Store, int, int]:
    """Two connections to keys that only this run uses, this rank, and the number of ranks."""
    try:
        store, rank, count = next(
            dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS))
        )
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        second = dist.TCPStore(*address, timeout=_STORE_TIMEOUT)
        shared = dist.PrefixStore("vecenv", store)
        prefix = _ask_for_prefix(shared, rank) if rank else _give_prefix(shared, count)
    except ValueError as error:
        raise InputError(f"RANK, WORLD_SIZE or MASTER_PORT cannot be used: {error}") from None
    except dist.DistError as error:
        raise RankError(f"rank {os.environ['RANK']} could not meet the others: {error}") from None
    return dist.PrefixStore(prefix, store), dist.PrefixStore(prefix, second), rank, count


# The store outlives torchrun's restarts, and its machines count those differently. So each rank
# asks with a new token, and an answer to an old one goes unread.


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    store.set(f"token/{rank}", token := secrets.token_hex(8))
    deadline = time.monotonic() + JOIN_SECONDS
    while not store.check([token]):
        _pause(deadline, [0])
    prefix = store.get(token).decode()
    store.set(f"{prefix}/{rank}", "")
    return prefix


def _give_prefix(store: dist.Store, count: int) -> str:
    prefix, deadline = secrets.token_hex(8), time.monotonic() + JOIN_SECONDS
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
    time.sleep(0.02)
