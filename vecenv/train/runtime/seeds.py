"""From a run's one seed to the seeds of its envs, which no other run or evaluation shares.

`envs.reset(seed=s)` gives its envs s, s + 1 and so on, as Gymnasium does. If a run passed its own
seed there, the runs with seeds 1 and 2 would have all but one of their envs in common. So each run
takes consecutive seeds from a starting point of its own:

    below 2**29       left to users, as in `evaluate(seed=2)`
    2**29 to 2**30    the evaluations and recordings that runs choose for themselves
    2**30 to 2**31    training: each rank, and each resume, takes the next unused ones

Larger seeds would make this easier, but many envs take only an int32.
"""

import numpy as np

# 2**64 divided by the golden ratio. Its multiples spread as evenly as any can: the starting points
# of a thousand consecutive seeds are at least 200,000 apart.
_GOLDEN = 0x9E3779B97F4A7C15


def training_seed(run_seed: int, used: int) -> int:
    """The first of the env seeds that follow the `used` ones which the run has already taken."""
    return _in_range_from(2**30, run_seed, used)


def evaluation_seed(run_seed: int, run_format: int) -> int:
    """The seed of an evaluation that was given none. `run_format` is the one the run began in."""
    if run_format < 5:
        return (run_seed + 2_000_000) % 2**32
    return _in_range_from(2**29, run_seed, 0)


def recording_seed(run_seed: int) -> int:
    """Far from the run's evaluations, or a clone would be evaluated on the levels that it saw."""
    return _in_range_from(2**29, run_seed, 2**27)


def derived_seed(*numbers: int) -> int:
    """A seed for one generator, such as that of a team's sampling."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


def _in_range_from(low: int, run_seed: int, offset: int) -> int:
    size = low - low // 64  # which leaves room for the last run's envs before 2 * low
    start = (run_seed * _GOLDEN % 2**64) * size // 2**64
    return low + (start + offset) % size
