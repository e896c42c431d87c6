"""A run under torchrun: joining the job's ranks, and checking that they agree."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vecenv.errors import InputError
from vecenv.train.ranks.base import ALONE, Ranks


def has_many_ranks() -> bool:
    is_rank = all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))
    return is_rank and os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def threads_were_capped() -> bool:
    """torchrun gives each of several ranks one thread, as it cannot know their share of cores."""
    several = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
    return several and os.environ.get("OMP_NUM_THREADS") == "1"


@contextlib.contextmanager
def job_ranks(settings: Mapping[str, Any], run_dir: Path | None) -> Iterator[Ranks]:
    """Ranks that each ask for a folder and settings of their own make a run each."""
    if has_many_ranks():
        from vecenv.train.ranks.group import joined

        with joined() as group:
            asked = group.gather({name: repr(value) for name, value in settings.items()})
            folders = set(group.gather(run_dir))
            if not (differences := _differences(asked)):
                yield group
                return
            if None in folders or len(folders) < group.count:
                raise InputError(
                    f"every rank needs the same settings, but {differences[0]}. For separate "
                    "runs, give each rank its own run_dir"
                )
    yield ALONE


def require_same(ranks: Ranks, facts: Mapping[str, object]) -> None:
    if differences := _differences(ranks.gather(facts)):
        raise InputError(f"the ranks cannot train one policy: {differences[0]}")


def _differences(by_rank: list[Any]) -> list[str]:
    first = by_rank[0]
    return [
        f"{name} is {first.get(name, 'not given')} on rank 0 and {own.get(name, 'not given')} on "
        f"rank {rank}"
        for rank, own in enumerate(by_rank)
        for name in first | own
        if name != "device" and first.get(name) != own.get(name)
    ]
