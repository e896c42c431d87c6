"""A bonus for rare observations, for envs in which random play never meets a reward."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.train.storage import Segments

_CELLS_PER_STD = 2  # how finely normalised numbers are told apart


def novelty(segments: Segments[NDArray[Any]]) -> NDArray[np.float32]:
    """1 / sqrt(how often this batch holds the sample's observation), as (segments, steps).

    It is then standardised. With a mean of 0 it does not pay an agent to stay alive.
    """
    live = segments.live
    parts = [part[live].reshape(np.count_nonzero(live), -1) for part in segments.inputs]
    cells = (np.floor(x * _CELLS_PER_STD) + 0.0 if x.dtype.kind == "f" else x for x in parts)
    rows = np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in cells])
    keys = rows.view(f"V{rows.shape[1]}").ravel()
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    bonus = np.zeros(live.shape, np.float32)
    if counts.min() < counts.max():
        rarity = counts[places] ** -0.5
        bonus[live] = (rarity - rarity.mean()) / rarity.std()
    return bonus
