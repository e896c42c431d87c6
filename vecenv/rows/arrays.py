"""Packs many values of a space into rows at once. It is the reverse of `Layout.unpack`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import Leaf, TextLeaf
from vecenv.rows.spaces import Path
from vecenv.rows.variable import structure_of
from vecenv.validation import as_numbers, cast, describe


def part_at(nested: Any, path: Path) -> Any:
    """None if `nested` has nothing there."""
    for key in path:
        if isinstance(nested, np.ndarray):  # indexing it would give a row, not a Tuple's part
            return None
        try:
            nested = nested[key]
        except (LookupError, TypeError):
            return None
    return nested


def as_rows(layout: Layout, nested: Any) -> NDArray[Any]:
    """`nested` has an array for each leaf, with the rows first. Any other keys are left out."""
    if not layout.packed:
        return _values(layout.leaves[0], nested)
    columns = [_values(leaf, part_at(nested, leaf.path)) for leaf in layout.leaves]
    rows = np.zeros((len(columns[0]), layout.nbytes), np.uint8)
    structure = structure_of(layout.root)
    for leaf, values in zip(layout.leaves, columns, strict=True):
        if len(values) != len(rows):
            raise InputError(
                f"{leaf.name} has {len(values)} rows, but {layout.leaves[0].name} has {len(rows)}"
            )
        if leaf.path in structure:
            _require_in_range(leaf, values)
        leaf.view(rows)[...] = values
    return rows


def _values(leaf: Leaf, given: Any) -> NDArray[Any]:
    if given is None:
        raise InputError(f"{leaf.name} is missing")
    array = _strings(leaf, given) if isinstance(leaf, TextLeaf) else as_numbers(given, leaf.name)
    if array.shape[1:] != leaf.shape or not array.ndim:
        expected = ", ".join(["rows", *map(str, leaf.shape)])
        raise InputError(f"{leaf.name}: expected shape ({expected}), got {array.shape}")
    return array if array.dtype == leaf.dtype else cast(array, leaf.dtype, leaf.name)


def _strings(leaf: TextLeaf, given: Any) -> NDArray[np.bytes_]:
    if isinstance(given, str | bytes) or not isinstance(given, Sequence | np.ndarray):
        raise InputError(f"{leaf.name}: expected a string for each row, got {describe(given)}")
    texts = np.array(given, object)
    encoded = {}  # each distinct string is checked once
    for text in texts.flat:
        if not isinstance(text, str | bytes) or text not in encoded:
            plain = text.decode(errors="replace") if isinstance(text, bytes) else text
            encoded[text] = leaf.conform(plain).encode()
    return np.array([encoded[text] for text in texts.flat], leaf.dtype).reshape(texts.shape)


def _require_in_range(leaf: Leaf, values: NDArray[Any]) -> None:
    """For a length, an index or a Graph's links."""
    space: Any = leaf.space
    highest = space.n - 1 if isinstance(space, spaces.Discrete) else space.high.max()
    if (wrong := (values < 0) | (values > highest)).any():
        raise InputError(f"{leaf.name} holds {values[wrong][0]}, outside 0 to {highest}")
