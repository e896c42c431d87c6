"""Keeps a critic's units in step with the returns (PopArt)."""

import math
from typing import Any

from vecenv.train.model.heads import ValueHead

_DECAY = 0.9  # how much of the return statistics each update keeps


class ValueScale:
    """It holds views of the head's tensors, so make it once those are where they will stay.

    On a CPU the views are NumPy's, whose operations cost a fraction of torch's.
    """

    def __init__(self, head: ValueHead) -> None:
        self.rewards, self.moments = head.rewards, head.moments.numpy()
        self.is_on_cpu = head.std.is_cpu
        tensors = (head.out.weight.data, head.out.bias.data, head.mean, head.std)
        views: list[Any] = [x.numpy() if self.is_on_cpu else x for x in tensors]
        self.weight, self.bias, self.mean, self.std = views

    @property
    def is_untrained(self) -> bool:
        """The critic then predicts `mean` for every observation."""
        return not self.moments[0]

    @property
    def value_size(self) -> float:
        """The root mean square of the latest returns."""
        total, _, squares = self.moments.tolist()
        return math.sqrt(squares / total) if total else 0.0

    def multiply(self, factor: float) -> None:
        """Multiply every prediction, and the statistics of the returns."""
        self.mean *= factor
        self.std *= factor
        self.moments[1:] *= factor, factor * factor

    def rescale(self, mean: float, variance: float, min_std: float) -> float:
        """Follow a batch of returns' statistics, leaving every prediction as it was.

        Returns the new standard deviation.
        """
        total, mean_sum, square_sum = self.moments.tolist()
        total = _DECAY * total + (1 - _DECAY)
        square_sum = _DECAY * square_sum + (1 - _DECAY) * (variance + mean * mean)
        mean_sum = _DECAY * mean_sum + (1 - _DECAY) * mean
        self.moments[:] = total, mean_sum, square_sum
        mean = mean_sum / total
        std = math.sqrt(max(square_sum / total - mean * mean, min_std**2))
        if self.is_on_cpu:
            old_mean, old_std = self.mean.item(), self.std.item()
            self.weight *= old_std / std
            self.bias[0] = (old_std * self.bias.item() + old_mean - mean) / std
            self.mean[()], self.std[()] = mean, std
        else:  # reading a number would wait for the device
            self.weight.mul_(self.std / std)
            self.bias.mul_(self.std).add_(self.mean - mean).div_(std)
            self.mean.fill_(mean)
            self.std.fill_(std)
        return std
