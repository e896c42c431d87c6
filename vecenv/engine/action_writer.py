"""Checks a batch of actions and writes it into the block, before any worker moves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.engine.batches import Workers
from vecenv.errors import InputError
from vecenv.rows.block import Rows
from vecenv.rows.nodes import Leaf, TextLeaf
from vecenv.rows.spaces import discrete_range
from vecenv.rows.spec import SpaceSpec
from vecenv.validation import as_numbers, cast, describe, require_shape


class Writers(NamedTuple):
    write: Callable[[Any, Workers], None]  # the actions of some workers' rows, or raises InputError
    in_c: _C.ActionWriter | None  # what `write` tries first, if an action is one array of numbers


def action_writers(spec: SpaceSpec, rows: Rows, per_worker: int, drop_in: bool) -> Writers:
    layout = spec.actions
    number_writer = _DropInWriter if drop_in else _NumberWriter
    writers = [
        (_TextWriter if isinstance(leaf, TextLeaf) else number_writer)(leaf, spec, rows, per_worker)
        for leaf in layout.leaves
    ]
    if isinstance(layout.root, Leaf):
        (only,) = writers
        return Writers(only.write, only.in_c if isinstance(only, _NumberWriter) else None)

    def write_nested(actions: Any, workers: Workers) -> None:
        for writer, values in zip(writers, layout.flatten(actions), strict=True):
            writer.write(values, workers)

    return Writers(write_nested, None)


class _LeafWriter:
    def __init__(self, leaf: Leaf, spec: SpaceSpec, rows: Rows, per_worker: int) -> None:
        self.leaf = leaf
        self.rows = rows
        self.per_worker = per_worker
        self.codec = _C.Codec(leaf.codec_spec(), spec.actions.nbytes)

    def write(self, values: Any, workers: Workers) -> None:
        raise NotImplementedError

    def ids(self, workers: Workers) -> NDArray[np.int64]:
        """The numbers of these workers' rows."""
        ids = np.add.outer(np.array(workers) * self.per_worker, np.arange(self.per_worker))
        return ids[ids < len(self.rows.mask)]  # type: ignore[no-any-return]


class _TextWriter(_LeafWriter):
    def write(self, values: Any, workers: Workers) -> None:
        ids = self.ids(workers).tolist()
        if isinstance(values, np.ndarray):
            values = values.tolist()
        if not isinstance(values, list | tuple) or len(values) != len(ids):
            raise InputError(
                f"{self.leaf.name}: expected {len(ids)} strings, got {describe(values)}"
            )
        for row, value in zip(ids, values, strict=True):
            if self.rows.acting[row]:
                self.codec.pack(value, self.rows.actions, row)


class _NumberWriter(_LeafWriter):
    def __init__(self, leaf: Leaf, spec: SpaceSpec, rows: Rows, per_worker: int) -> None:
        super().__init__(leaf, spec, rows, per_worker)
        self.agents_per_env = spec.agents_per_env
        # Only a lone Discrete is ever padded, and then each agent has bounds of its own.
        padded = spec.unpadded and not spec.actions.packed
        own = [action for _, action in spec.unpadded] if padded else [leaf.space]
        ranges = [np.stack(found, axis=-1) for space in own if (found := discrete_range(space))]
        self.bounds = np.array(ranges, np.int64)
        self.in_c = _C.ActionWriter(
            self.codec, rows.actions, rows.acting, self.bounds, len(rows.mask), per_worker, len(own)
        )
        self.write_in_c = self.in_c.write  # returns False if it declines the values

    def write(self, values: Any, workers: Workers) -> None:
        if self.write_in_c(values, workers):
            return
        array = self.as_array(values)
        if array is not values and self.write_in_c(array, workers):
            return
        ids = self.ids(workers)
        require_shape(array, (len(ids), *self.leaf.shape), f"{self.leaf.name} (one for each row)")
        array = array.copy()
        array[~self.rows.acting[ids]] = 0  # these are ignored, so they need not fit the dtype
        array = cast(array, self.leaf.dtype, self.leaf.name)
        if not self.write_in_c(array, workers):
            raise InputError(self._describe_wrong_action(array, ids))

    def as_array(self, values: Any) -> NDArray[Any]:
        return as_numbers(values, self.leaf.name)

    def _describe_wrong_action(self, array: NDArray[Any], ids: NDArray[np.int64]) -> str:
        if self.bounds.size:
            bounds = self.bounds[ids % len(self.bounds)]
            wrong = (array < bounds[..., 0]) | (array > bounds[..., 1])
        else:
            wrong = np.isnan(array)
        wrong[~self.rows.acting[ids]] = False
        index = tuple(np.argwhere(wrong)[0].tolist())
        expected = "{} to {}".format(*bounds[index]) if self.bounds.size else "a number"
        return (
            f"{self.leaf.name} at {list(index)}, for env {ids[index[0]] // self.agents_per_env}: "
            f"expected {expected}, got {array[index]}"
        )


class _DropInWriter(_NumberWriter):
    """Like Gymnasium and SB3, it takes a bare number for each env if an action has only one."""

    def as_array(self, values: Any) -> NDArray[Any]:
        array = super().as_array(values)
        if array.ndim == 1 and math.prod(self.leaf.shape) == 1:
            return array.reshape(len(array), *self.leaf.shape)
        return array
