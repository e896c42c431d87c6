"""The one point through which learners agree. This class is a lone rank's; group.py has many."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Ranks:
    """Every rank must make the same calls in the same order, and gets the same results."""

    rank, count = 0, 1
    local_rank: int | None = None  # among the ranks of this machine, if it can see others

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in the ranks' order. It is pickled, so it should be small."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def sum(self, tensor: torch.Tensor, weight: float = 1.0) -> None:
        """Replace a flat float32 tensor with the weighted sum of all the ranks'.

        A lone rank's weight must be 1.
        """

    def set_device(self, device: torch.device) -> None:
        """Say, once, where the tensors to be summed will be."""


ALONE = Ranks()
