"""From the policy's actions to the env's.

The policy counts discrete choices from 0, and its continuous actions span about -1 to 1.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import Leaf
from vecenv.rows.spaces import Space, discrete_range

Floats = NDArray[np.float64]

_NO_BOUND = 1e15  # envs write a dtype's limit, or a number like it, where they mean none
_JOINT_NO_BOUND = 1e6  # the same, with `joint_bounds`
_LARGEST_INTEGER = 2.0**63 - 1024  # the largest float64 that an int64 can hold


class ActionDecoder:
    """Gives a batch of actions, nested like the space and within its bounds.

    `own` has each slot's action space, if they differ. `joint_bounds` is for runs of format 2 and
    before: it ignores `own`, and does not scale a Box that has a very large bound.
    """

    def __init__(self, layout: Layout, own: Sequence[Space], joint_bounds: bool) -> None:
        self.layout = layout
        self.leaves: list[DiscreteLeaf | BoxLeaf] = []
        discrete = continuous = 0
        for leaf in layout.leaves:
            size = math.prod(leaf.shape)
            if bounds := discrete_range(leaf.space):
                self.leaves.append(DiscreteLeaf(leaf, slice(discrete, discrete + size), *bounds))
                discrete += size
            else:
                boxes = own if own and not (layout.packed or joint_bounds) else [leaf.space]
                columns = slice(continuous, continuous + size)
                self.leaves.append(BoxLeaf(leaf, columns, boxes, joint_bounds))
                continuous += size

    def __call__(self, discrete: NDArray[np.int64], continuous: NDArray[np.float32]) -> Any:
        """The rows must be those of whole envs, in order."""
        if isinstance(self.layout.root, Leaf):
            return self.leaves[0](discrete, continuous)
        return self.layout.nest(decode(discrete, continuous) for decode in self.leaves)

    def invert(
        self, actions: Sequence[NDArray[Any]]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The policy's actions for the env's, which are given as an array for each leaf."""
        rows = len(actions[0])
        discrete, continuous = [np.zeros((rows, 0), np.int64)], [np.zeros((rows, 0))]
        for part, values in zip(self.leaves, actions, strict=True):
            columns = part.invert(values).reshape(rows, -1)
            if isinstance(part, BoxLeaf):
                continuous.append(columns)
            else:
                discrete.append(columns)
        return np.hstack(discrete), np.hstack(continuous).astype(np.float32)

    def policy_bounds(self) -> Floats:
        """The lows and the highs of the continuous actions, in the policy's units, as (2, D)."""
        bounds = [np.zeros((2, 0))]
        for part in self.leaves:
            if isinstance(part, BoxLeaf):
                low_and_high = np.stack([part.low[0], part.high[0]])
                bounds.append(part.in_policy_units(low_and_high).reshape(2, -1))
        return np.concatenate(bounds, 1)


class DiscreteLeaf:
    """Shifts some `columns` of the policy's choices to start at the space's lowest values."""

    def __init__(
        self, leaf: Leaf, columns: slice, low: NDArray[np.int64], high: NDArray[np.int64]
    ) -> None:
        self.leaf, self.columns = leaf, columns
        self.low, self.high, self.shifted = low, high, bool(low.any())

    def __call__(self, discrete: NDArray[np.int64], _: NDArray[np.float32]) -> NDArray[Any]:
        values = discrete[:, self.columns].reshape(len(discrete), *self.leaf.shape)
        return np.asarray(values + self.low if self.shifted else values, self.leaf.dtype)

    def invert(self, values: NDArray[Any]) -> NDArray[Any]:
        wrong = (values < self.low) | (values > self.high)
        if wrong.any():
            raise InputError(
                f"{self.leaf.name} holds {values[wrong][0]}, outside {self.leaf.space}"
            )
        return values.astype(np.int64) - self.low


class BoxLeaf:
    """Turns some `columns` of the policy's numbers into `centre + radius * x`, and clips that.

    `centre`, `radius`, `low` and `high` have an entry for each of `boxes`, along their first axis.
    """

    def __init__(self, leaf: Leaf, columns: slice, boxes: Sequence[Space], joint: bool) -> None:
        self.leaf, self.columns = leaf, columns
        low, high = np.zeros((2, len(boxes), *leaf.shape))
        for slot, box in enumerate(boxes):
            assert isinstance(box, spaces.Box)
            corner = (slot, *map(slice, box.shape))
            low[corner], high[corner] = box.low, box.high
        if joint:
            near = np.maximum(np.abs(low), np.abs(high)) <= _JOINT_NO_BOUND
            bottom, top = np.where(near, low, -1), np.where(near, high, 1)
        else:
            bottom, top = _span(low, high, leaf.dtype)
        self.centre, self.radius = top / 2 + bottom / 2, top / 2 - bottom / 2
        largest = float(np.finfo(leaf.dtype).max) if leaf.dtype.kind == "f" else _LARGEST_INTEGER
        self.low, self.high = low.clip(-largest, largest), high.clip(-largest, largest)
        self.by_row: list[Floats] = [np.empty(0)]  # those four, repeated for each row of a batch

    def __call__(self, _: NDArray[np.int64], continuous: NDArray[np.float32]) -> NDArray[Any]:
        # On small arrays, broadcasting and `clip` take several times as long as this does.
        if len(self.by_row[0]) != (rows := len(continuous)):
            arrays = (self.centre, self.radius, self.low, self.high)
            self.by_row = [np.resize(x, (rows, x[0].size)) for x in arrays]
        centre, radius, low, high = self.by_row
        values = centre + radius * continuous[:, self.columns].astype(np.float64)
        values = np.minimum(np.maximum(values, low), high).reshape(rows, *self.leaf.shape)
        return np.asarray(
            values if self.leaf.dtype.kind == "f" else values.round(), self.leaf.dtype
        )

    def invert(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value past a bound counts as that bound, as most envs take it."""
        if not np.isfinite(values).all():
            raise InputError(f"{self.leaf.name} holds {values[~np.isfinite(values)][0]}")
        return self.in_policy_units(values.clip(self.low[0], self.high[0]))

    def in_policy_units(self, values: NDArray[Any]) -> Floats:
        """By the first box's bounds."""
        offsets: Floats = values - self.centre[0]
        return offsets / np.where(self.radius[0], self.radius[0], 1)


def _span(low: Floats, high: Floats, dtype: np.dtype[Any]) -> tuple[Floats, Floats]:
    """The env's actions for which the policy's -1 and 1 stand. Usually they are the bounds.

    With only one bound they lie near it: 5 and 15 for Box(5, inf), and 0 and 2 for Box(0, inf).
    A huge bound counts as none, unless the other is of a like size, as in Box(1e15, 2e15).
    """
    far = min(_NO_BOUND, np.iinfo(dtype).max) if dtype.name in ("int32", "uint32") else _NO_BOUND
    no_low = np.isinf(low) | ((low <= -far) & (high > 1e-6 * low))
    no_high = np.isinf(high) | ((high >= far) & (low < 1e-6 * high))
    low, high = np.where(no_low, -1, low), np.where(no_high, 1, high)
    return (
        np.where(no_low & ~no_high, high - 2 * np.maximum(1, np.abs(high)), low),
        np.where(no_high & ~no_low, low + 2 * np.maximum(1, np.abs(low)), high),
    )
