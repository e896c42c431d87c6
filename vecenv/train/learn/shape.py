"""The sizes of an update's batch and of its minibatches."""

import math
from dataclasses import dataclass

from vecenv.config.settings import Config
from vecenv.errors import InputError


@dataclass(frozen=True)
class BatchShape:
    segments: int  # in a batch
    minibatch: int  # samples


def batch_shape(config: Config, rows: int) -> tuple[BatchShape, str | None]:
    """The sizes that `config` asks for, and a note if the minibatch had to change."""
    length = config.segment_length
    samples = config.batch_size or rows * length
    if samples % length or samples < rows * length:
        raise InputError(
            f"batch_size={samples} must be a multiple of segment_length={length}, and hold a "
            f"segment from each of the {rows} agents: at least {rows * length}"
        )
    unit = length if config.keeps_segments_whole else 1
    sizes = (unit * count for count in _divisors(samples // unit))
    minibatch = min(sizes, key=lambda size: abs(math.log(size / config.minibatch_size)))
    note = None
    if minibatch != config.minibatch_size:
        whole = f"be whole segments of {length} and " if config.keeps_segments_whole else ""
        note = (
            f"minibatch_size is {minibatch}, not {config.minibatch_size}: it must {whole}divide "
            f"the batch of {samples}"
        )
    return BatchShape(samples // length, minibatch), note


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return small + [number // n for n in small]
