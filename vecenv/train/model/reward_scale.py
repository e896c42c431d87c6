"""How large a run's rewards are. The critic learns in units that follow from that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

OUTLIER = 100  # times the largest reward so far
_TYPICAL_MEMORY, _LARGEST_MEMORY = 0.9, 0.99  # what each batch that has any reward keeps of them
_MUCH_SMALLER = 0.1


class RewardSizes(NamedTuple):
    """Of a batch's rewards that are not zero."""

    number: int
    squares: float
    largest: float

    @classmethod
    def of(cls, rewards: NDArray[Any]) -> "RewardSizes":
        squares = np.square(rewards, dtype=np.float64)
        largest = math.sqrt(squares.max(initial=0))
        return cls(int(np.count_nonzero(squares)), float(squares.sum()), largest)

    @classmethod
    def joined(cls, parts: Sequence["RewardSizes"]) -> "RewardSizes":
        numbers, squares, largest = zip(*parts, strict=True)
        return cls(sum(numbers), sum(squares), max(largest))


def median_size(rewards: NDArray[Any]) -> float:
    """Of those that are not zero, or 0. Of two it takes the smaller."""
    sizes = np.sort(np.abs(rewards[rewards != 0]))
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


class RewardScale(nn.Module):
    """It is a module so that it is saved and loaded with the policy's weights.

    One huge reward must not set the critic's units, or all the others would be lost beside it. So
    the critic's targets count a reward as at most `limit`. If such rewards keep coming, the limit
    rises a hundredfold with each, and soon lets them through. The policy always gets them whole.
    """

    def __init__(self) -> None:
        super().__init__()
        self.number = self.squares = self.largest = 0.0
        # Two batches in a row have had rewards of about this size. Until then the scale may be that
        # of one outlier, or of the run that this one started from.
        self.is_settled = False

    @property
    def typical(self) -> float:
        """The root mean square of the latest rewards that were not zero."""
        return math.sqrt(self.squares / self.number) if self.number else 1.0

    @property
    def limit(self) -> float:
        return OUTLIER * self.largest if self.largest else math.inf

    def add(self, batch: RewardSizes) -> None:
        """`batch` is of rewards that are already within `limit`."""
        if batch.number:
            self.number = _TYPICAL_MEMORY * self.number + batch.number
            self.squares = _TYPICAL_MEMORY * self.squares + batch.squares
            self.largest = max(_LARGEST_MEMORY * self.largest, batch.largest)

    def start_from(self, batch: RewardSizes, median: float) -> float:
        """While the scale is not settled, begin again from each batch that has rewards.

        Returns what the critic's values must be multiplied by: 1, unless they were learnt from
        much larger rewards than these.
        """
        if not batch.number:
            return 1.0
        has_history = self.number > 0
        shrank = has_history and batch.largest < _MUCH_SMALLER * self.typical
        factor = math.sqrt(batch.squares / batch.number) / self.typical if shrank else 1.0
        self.is_settled = has_history and not shrank and median <= self.limit
        self.largest = max(self.largest, median) if self.is_settled else median
        self.number = self.squares = 0.0
        return factor

    def get_extra_state(self) -> torch.Tensor:
        state = [self.number, self.squares, self.largest, self.is_settled]
        return torch.tensor(state, dtype=torch.float64)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.number, self.squares, self.largest, is_settled = state.tolist()
        self.is_settled = bool(is_settled)
