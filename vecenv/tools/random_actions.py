"""Seeded random actions that respect a batch's action mask."""

from typing import Any

import numpy as np

from vecenv.rows.batch import Batch
from vecenv.rows.layout import Layout, Leaf
from vecenv.rows.spaces import discrete_range


def random_actions(layout: Layout, batch: Batch, rng: np.random.Generator) -> Any:
    return layout.nest(_for_leaf(leaf, batch, rng) for leaf in layout.leaves)


def _for_leaf(leaf: Leaf, batch: Batch, rng: np.random.Generator) -> Any:
    rows = len(batch.mask)
    if (found := discrete_range(leaf.space)) is None:
        leaf.space.seed(int(rng.integers(2**31)))
        return [leaf.space.sample() for _ in range(rows)]
    low, high = found
    if batch.action_mask is None:
        return rng.integers(low, high + 1, (rows, *leaf.shape))
    scores = rng.random(batch.action_mask.shape) + batch.action_mask
    parts = np.split(scores, np.cumsum(high - low + 1)[:-1], axis=1)
    return np.stack([part.argmax(1) for part in parts], 1).reshape(rows, *leaf.shape) + low
