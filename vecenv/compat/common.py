"""What both drop-ins ask of the engine."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.base import DropIn
from vecenv.adapters.factories import Factory, env_factories, resolve
from vecenv.engine.make import start
from vecenv.engine.vec_env import VecEnv
from vecenv.errors import InputError
from vecenv.rows.layout import Layout, TextLeaf
from vecenv.validation import describe


def start_engine(env_fns: Iterable[Factory], drop_in: DropIn, **arguments: Any) -> VecEnv:
    """Its batches are views of the block, which the drop-in copies as its library expects."""
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise InputError(f"env_fns must be a list of factories, got {describe(env_fns)}")
    return VecEnv(
        start(
            env_factories(list(env_fns), None, None, resolve),
            copy=False,
            drop_in=drop_in,
            **arguments,
        )
    )


def observations(layout: Layout, rows: NDArray[Any], copy: bool) -> Any:
    """Nested like the space: an array for each leaf, and a tuple of str for a string."""
    if not layout.packed:
        return rows.copy() if copy else rows
    leaves = []
    for leaf in layout.leaves:
        values: Any = leaf.view(rows)
        if isinstance(leaf, TextLeaf):
            values = tuple(text.decode() for text in values.tolist())
        elif copy:
            values = np.array(values, order="C")
        leaves.append(values)
    return layout.nest(leaves)
