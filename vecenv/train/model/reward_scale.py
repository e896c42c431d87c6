"""How large a run's rewards are. The critic learns in units that follow from that."""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

OUTLIER = 100  # times the largest recent reward
# Each batch that has any reward multiplies the running statistics by these.
_DECAY, _DECAY_OF_LARGEST = 0.9, 0.99
_MEDIAN_SAMPLES = 64  # enough to tell the size, and much quicker than all of them
_MUCH_SMALLER = 0.1
# A lull lasts long enough to judge once each row has had this many episodes, or this many steps.
_LULL_EPISODES, _LULL_STEPS = 2, 2000


class RewardSizes(NamedTuple):
    """Of a batch's rewards that are not zero."""

    number: int
    squares: float
    largest: float
    median: float

    @classmethod
    def of(cls, rewards: NDArray[Any]) -> "RewardSizes":
        sizes = np.abs(rewards[rewards != 0], dtype=np.float64)
        if not len(sizes):
            return cls(0, 0.0, 0.0, 0.0)
        # An odd stride does not fall on the same step of every segment.
        stride = (len(sizes) // _MEDIAN_SAMPLES) | 1
        some = np.sort(sizes[::stride])
        median = some[(len(some) - 1) // 2]
        return cls(len(sizes), float(np.square(sizes).sum()), float(sizes.max()), float(median))

    @classmethod
    def joined(cls, parts: Sequence["RewardSizes"]) -> "RewardSizes":
        return cls(
            sum(part.number for part in parts),
            sum(part.squares for part in parts),
            max(part.largest for part in parts),
            statistics.median_low([part.median for part in parts if part.number] or [0.0]),
        )


@dataclass
class Lull:
    """Consecutive batches in which every reward was much smaller than most used to be."""

    steps: int = 0
    episodes: int = 0
    largest: float = 0.0
    median: float = 0.0


class RewardScale(nn.Module):
    """Running statistics of the rewards. As a module, it is saved with the policy's weights.

    One huge reward must not set the critic's units, or all the others would be lost beside it. So
    the critic's targets count a reward as at most `limit`. If such rewards keep coming, the limit
    rises a hundredfold with each, and soon lets them through. The policy always gets them whole.

    Rewards may also shrink for good, as in a curriculum or a new env. The critic's old values would
    then drown every advantage, so `shrink_factor` says when to scale them down.
    """

    def __init__(self) -> None:
        super().__init__()
        self.number = self.squares = self.largest = 0.0
        self.usual = 0.0  # the median size of the rewards that the critic learnt from
        self.lull = Lull()
        self.has_warned = False

    @property
    def typical(self) -> float:
        """The root mean square of the latest rewards that were not zero."""
        if self.number:
            return math.sqrt(self.squares / self.number)
        return self.usual or 1.0

    def start_afresh(self) -> None:
        """`typical` will be that of the next rewards alone."""
        self.number = self.squares = 0.0

    def limit(self, batch: RewardSizes) -> float:
        """The most that one of this batch's rewards counts as."""
        return OUTLIER * (self.largest or batch.median)

    def warn_of_far_outlier(self, batch: RewardSizes) -> None:
        limit = self.limit(batch)
        if batch.median <= limit < batch.largest / OUTLIER and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"a reward of size {batch.largest:.3g} is far beyond the others, of about "
                f"{limit / OUTLIER:.3g}, so the critic counts it as {limit:.3g}. If such rewards "
                "are rare and are what matters, the small ones will steer the policy in between: "
                "set min_return_std to a tenth of a large one",
                stacklevel=2,
            )

    def add(self, batch: RewardSizes, steps: int, episodes: int) -> None:
        """`batch` is of rewards that are already within `limit`. `episodes` ended among them."""
        if batch.largest >= _MUCH_SMALLER * self.usual:
            self.usual, self.lull = max(_DECAY * self.usual, batch.median), Lull()
        elif batch.number or self.lull.steps:
            self.lull.steps += steps
            self.lull.episodes += episodes
            self.lull.largest = max(self.lull.largest, batch.largest)
            self.lull.median = max(self.lull.median, batch.median)
        if batch.number:
            self.number = _DECAY * self.number + batch.number
            self.squares = _DECAY * self.squares + batch.squares
            self.largest = max(_DECAY_OF_LARGEST * self.largest, batch.largest)

    def shrink_factor(self, rows: int, gamma: float, value_size: float) -> float:
        """What to multiply the critic's values by, which are about `value_size`. It is usually 1.

        Small rewards may only be the start of an episode whose goal pays well. So it waits for
        whole episodes, and then for values that no sum of such rewards could reach.
        """
        lull = self.lull
        if lull.episodes < _LULL_EPISODES * rows and lull.steps < _LULL_STEPS * rows:
            return 1.0
        shrinkage = lull.median / self.usual
        self.usual, self.lull = lull.median, Lull()
        episode_length = lull.steps / max(lull.episodes, rows)
        horizon = min(episode_length, 1 / (1 - gamma)) if gamma < 1 else episode_length
        if value_size < 3 * lull.largest * horizon:
            return 1.0
        self.start_afresh()
        self.largest = lull.largest
        return max(shrinkage, lull.largest / value_size)

    def get_extra_state(self) -> torch.Tensor:
        state = [self.number, self.squares, self.largest, self.usual]
        return torch.tensor(state, dtype=torch.float64)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.number, self.squares, self.largest, self.usual = state.tolist()
