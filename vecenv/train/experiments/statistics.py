"""Bootstrap intervals and the interquartile mean, as in Agarwal et al. (2021), arXiv 2108.13264."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)


def mean_interval(values: Numbers) -> Numbers | None:
    """The 95% percentile interval of the mean over seeds, which is the first axis of `values`.

    The result's first axis has the low and the high end. One seed gives no interval.
    """
    if (seeds := len(values)) < 2:
        return None
    draws = np.random.default_rng(0).multinomial(seeds, [1 / seeds] * seeds, RESAMPLES)
    ends: Numbers = np.percentile(draws @ values / seeds, _PERCENTILES, axis=0)
    return ends


def interquartile_mean(scores: Numbers) -> Numbers:
    """Along the last axis: the mean without the lowest and the highest quarter, rounded down."""
    count = scores.shape[-1]
    mean: Numbers = np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)
    return mean


def interquartile_interval(scores_by_task: Sequence[Numbers]) -> Numbers | None:
    """The 95% interval by a stratified bootstrap, which draws seeds within each task."""
    if min(map(len, scores_by_task)) < 2:
        return None
    rng = np.random.default_rng(0)
    draws = np.hstack([rng.choice(scores, (RESAMPLES, len(scores))) for scores in scores_by_task])
    return np.percentile(interquartile_mean(draws), _PERCENTILES)
