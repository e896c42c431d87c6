"""What a row is: where each leaf of a space lies in it, and how values get in and out."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.nodes import Branch, Leaf, TextLeaf
from vecenv.rows.spaces import (
    MAX_ITEMS,
    Path,
    Space,
    children,
    contents,
    is_text,
    label,
    text_width,
)
from vecenv.rows.variable import GraphNode, OneOfNode, SequenceNode, Variable
from vecenv.validation import describe

Shape = tuple[int, ...]


class Layout:
    """The row of one space: its leaves in the space's order, each aligned to its own dtype."""

    def __init__(
        self,
        space: Space,
        role: str,
        text_bytes: int,
        dropped: Sequence[Path] = (),
        max_items: int = MAX_ITEMS,
    ) -> None:
        self.space = space
        self.role, self.dropped = role, dropped
        self.text_bytes, self.max_items = text_bytes, max_items
        self.leaves: list[Leaf] = []
        self.nbytes = 0
        self.varies = False  # it has a Sequence, a Graph or a OneOf
        self.root = self._place(space, (), ())
        alignment = max((leaf.dtype.alignment for leaf in self.leaves), default=1)
        self.nbytes = round_up(self.nbytes, alignment)
        # A lone array keeps its own shape and dtype in the block; all else is a row of bytes.
        self.packed = type(self.root) is not Leaf
        self.shape = (self.nbytes,) if self.packed else self.leaves[0].shape
        self.dtype = np.dtype(np.uint8) if self.packed else self.leaves[0].dtype

    def _place(self, space: Space, path: Path, outer: Shape) -> Leaf | Branch:
        """Put the space's leaves at the end of the row. `outer` is as for a Leaf."""
        name = label(self.role, path)
        if inside := contents(space):
            return self._place_variable(space, inside, path, outer)
        if (parts := children(space)) is not None:
            nodes = {key: self._place(part, (*path, key), outer) for key, part in parts.items()}
            dropped = tuple(entry[-1] for entry in self.dropped if entry[:-1] == path)
            return Branch(name, path, isinstance(space, spaces.Dict), nodes, dropped)
        leaf: Leaf
        if is_text(space):
            dtype: np.dtype[Any] = np.dtype(f"S{text_width(space, self.text_bytes)}")
            leaf = TextLeaf(name, path, space, dtype, outer, self.nbytes, outer)
        else:
            dtype = np.dtype(space.dtype).newbyteorder("=")
            shape = (*outer, *map(int, space.shape or ()))
            offset = round_up(self.nbytes, dtype.alignment)
            leaf = Leaf(name, path, space, dtype, shape, offset, outer)
        self.leaves.append(leaf)
        self.nbytes = leaf.offset + leaf.nbytes
        return leaf

    def _place_variable(
        self, space: Space, inside: dict[Hashable, Space], path: Path, outer: Shape
    ) -> Variable:
        """As a Dict of fixed size. variable.py says what each of its keys holds."""
        self.varies = True
        start, max_items = self.nbytes, self.max_items
        count, per_item = spaces.Discrete(max_items + 1), (*outer, max_items)
        kind: type[Variable]
        parts: dict[Hashable, tuple[Space, Shape]]  # each one's space and outer axes
        if isinstance(space, spaces.Sequence):
            kind = SequenceNode
            parts = {"items": (inside["items"], per_item), "length": (count, outer)}
        elif isinstance(space, spaces.Graph):
            kind = GraphNode
            parts = {key: (part, per_item) for key, part in inside.items()}
            parts["edge_links"] = spaces.Box(0, max_items - 1, (2,), np.int32), per_item
            parts["num_nodes"] = count, outer
            parts["num_edges"] = count, outer
        else:
            kind = OneOfNode
            parts = {
                "index": (spaces.Discrete(len(inside)), outer),
                "values": (spaces.Tuple(inside.values()), outer),
            }
        nodes = {key: self._place(part, (*path, key), axes) for key, (part, axes) in parts.items()}
        return kind(
            name=label(self.role, path),
            path=path,
            is_dict=True,
            parts=nodes,
            dropped=(),
            space=space,
            max_items=max_items,
            span=slice(start, self.nbytes),
        )

    def codec(self) -> _C.Codec:
        return _C.Codec(self.root.codec_spec(), self.nbytes)

    def unpack(self, rows: NDArray[Any]) -> Any:
        """Nested views of `rows`, which may have any leading axes."""
        if not self.packed:
            return rows
        if not (
            isinstance(rows, np.ndarray)
            and rows.dtype == np.uint8
            and rows.shape[-1:] == self.shape
        ):
            raise InputError(
                f"unpack: expected uint8 of shape (..., {self.nbytes}), got {describe(rows)}"
            )
        contiguous = not rows.size or self.nbytes == 1 or rows.strides[-1] == 1
        return self.root.view(rows if contiguous else np.ascontiguousarray(rows))

    def flatten(self, nested: Any) -> list[Any]:
        """The leaves of a value that is nested like the space, in the order of `leaves`."""
        return list(_flatten(self.root, nested))

    def nest(self, leaves: Iterable[Any]) -> Any:
        """The reverse of `flatten`."""
        return _nest(self.root, iter(leaves))


def _nest(node: Leaf | Branch, leaves: Iterator[Any]) -> Any:
    if isinstance(node, Leaf):
        return next(leaves)
    parts = {key: _nest(part, leaves) for key, part in node.parts.items()}
    return parts if node.is_dict else tuple(parts.values())


def _flatten(node: Leaf | Branch, value: Any) -> Iterator[Any]:
    if isinstance(node, Leaf):
        yield value
        return
    # An array's first axis is its rows, which must not be taken for a Tuple's parts.
    if isinstance(value, np.ndarray):
        kind = "dict" if node.is_dict else "tuple"
        raise InputError(f"{node.name}: expected a {kind} of arrays, got {describe(value)}")
    value = node.conform(value)
    for key, part in node.parts.items():
        yield from _flatten(part, value[key])


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
