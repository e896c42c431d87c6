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
        self.nbytes = _round_up(
            self.nbytes, max((x.dtype.alignment for x in self.leaves), default=1)
        )
        # A lone array keeps its own shape and dtype in the block; all else is a row of bytes.
        self.packed = type(self.root) is not Leaf
        self.shape = (self.nbytes,) if self.packed else self.leaves[0].shape
        self.dtype = np.dtype(np.uint8) if self.packed else self.leaves[0].dtype

    def _place(self, space: Space, path: Path, outer: Shape) -> Leaf | Branch:
        name = label(self.role, path)
        if inside := contents(space):
            return self._place_variable(space, inside, path, outer)
        if (parts := children(space)) is not None:
            nodes = {key: self._place(part, (*path, key), outer) for key, part in parts.items()}
            gone = tuple(entry[-1] for entry in self.dropped if entry[:-1] == path)
            return Branch(name, path, isinstance(space, spaces.Dict), nodes, gone)
        leaf: Leaf
        if is_text(space):
            dtype: np.dtype[Any] = np.dtype(f"S{text_width(space, self.text_bytes)}")
            leaf = TextLeaf(name, path, space, dtype, outer, self.nbytes, outer)
        else:
            dtype = np.dtype(space.dtype).newbyteorder("=")
            shape = (*outer, *map(int, space.shape or ()))
            offset = _round_up(self.nbytes, dtype.alignment)
            leaf = Leaf(name, path, space, dtype, shape, offset, outer)
        self.leaves.append(leaf)
        self.nbytes = leaf.offset + leaf.nbytes
        return leaf

    def _place_variable(
        self, space: Space, inside: dict[Hashable, Space], path: Path, outer: Shape
    ) -> Variable:
        """As a Dict of fixed size. variable.py says what each of its keys holds."""
        most, start, self.varies = self.max_items, self.nbytes, True
        count, each = spaces.Discrete(most + 1), (*outer, most)
        kind: type[Variable]
        parts: dict[Hashable, tuple[Space, Shape]] = {k: (x, each) for k, x in inside.items()}
        if isinstance(space, spaces.Sequence):
            kind = SequenceNode
            parts["length"] = count, outer
        elif isinstance(space, spaces.Graph):
            kind = GraphNode
            parts["edge_links"] = spaces.Box(0, most - 1, (2,), np.int32), each
            parts |= {"num_nodes": (count, outer), "num_edges": (count, outer)}
        else:
            kind = OneOfNode
            parts = {"index": (spaces.Discrete(len(inside)), outer)}
            parts["values"] = spaces.Tuple(inside.values()), outer
        nodes = {key: self._place(part, (*path, key), axes) for key, (part, axes) in parts.items()}
        span = slice(start, self.nbytes)
        return kind(label(self.role, path), path, True, nodes, (), space, most, span)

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
        return list(_walk(self.root, nested))

    def nest(self, leaves: Iterable[Any]) -> Any:
        """The reverse of `flatten`."""
        return _nest(self.root, iter(leaves))


def _nest(node: Leaf | Branch, leaves: Iterator[Any]) -> Any:
    if isinstance(node, Leaf):
        return next(leaves)
    parts = {key: _nest(part, leaves) for key, part in node.parts.items()}
    return parts if node.is_dict else tuple(parts.values())


def _walk(node: Leaf | Branch, value: Any) -> Iterator[Any]:
    if isinstance(node, Leaf):
        yield value
        return
    # An array's first axis is its rows, which must not be taken for a Tuple's parts.
    if isinstance(value, np.ndarray):
        kind = "dict" if node.is_dict else "tuple"
        raise InputError(f"{node.name}: expected a {kind} of arrays, got {describe(value)}")
    value = node.conform(value)
    for key, part in node.parts.items():
        yield from _walk(part, value[key])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
