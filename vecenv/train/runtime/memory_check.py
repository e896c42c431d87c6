"""Refuses work that would not fit in memory, before any of it is allocated."""

import torch

from vecenv.errors import InputError
from vecenv.machine import usable_memory


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return usable_memory()


def require_memory(what: str, needs: dict[str, int], memory: int) -> None:
    """`needs` has the bytes of each part of `what`, by the words that describe it."""
    if (total := sum(needs.values())) > memory:
        largest = sorted(needs, key=needs.__getitem__, reverse=True)
        parts = "; ".join(f"{needs[name] / 2**30:,.1f} for {name}" for name in largest)
        raise InputError(
            f"{what} needs about {total / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f}: "
            + parts
        )
