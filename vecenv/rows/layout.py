"""What a row is: where each leaf of a space lies in it, and how values get in and out.

The C codec packs the common cases. For the rest it calls a node's `conform`, which returns the
value in plain form or raises the error that the user reads.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.spaces import Path, Space, children, is_text, label, text_width
from vecenv.validation import as_numbers, cast, describe, require_shape

# NumPy scalars are immutable, so the values of a small Discrete are made once and handed out.
_READY_MADE_SCALARS = 1024


@dataclass(frozen=True)
class Leaf:
    """An array, or a scalar, at a fixed offset in the row."""

    name: str
    path: Path
    space: Space
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def conform(self, value: Any) -> Any:
        array = as_numbers(value, self.name)
        require_shape(array, self.shape, self.name)
        return cast(array, self.dtype, self.name)

    def codec_spec(self) -> tuple[Any, ...]:
        place = (self.conform, self.offset, self.dtype, self.shape)
        if not isinstance(self.space, spaces.Discrete):
            return ("text" if self.dtype.kind == "S" else "array", *place, (), 0)
        start, count = int(self.space.start), min(int(self.space.n), _READY_MADE_SCALARS)
        return ("discrete", *place, tuple(map(self.dtype.type, range(start, start + count))), start)

    def view(self, rows: NDArray[np.uint8]) -> NDArray[Any]:
        field = rows[..., self.offset : self.offset + self.nbytes]
        return field.view(self.dtype).reshape((*rows.shape[:-1], *self.shape))


class TextLeaf(Leaf):
    """A string as UTF-8, padded with zero bytes."""

    def conform(self, value: Any) -> str:
        if not isinstance(value, str):
            raise InputError(f"{self.name}: expected a str, got {describe(value)}")
        try:
            length = len(value.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"{self.name}: the string is not valid Unicode ({error})") from None
        if value.endswith("\0"):
            raise InputError(f"{self.name}: a string may not end with a NUL character")
        if length > self.nbytes:
            stated = isinstance(self.space, spaces.Text)
            widen = (
                "Raise the Text space's max_length"
                if stated
                else f"Pass text_bytes={length} or more"
            )
            key = self.path[0] if len(self.path) == 1 else self.path
            droppable = self.path and self.name.startswith("observation")
            raise InputError(
                f"{self.name}: a string of {length} bytes does not fit its field of {self.nbytes}. "
                + widen
                + (f", or leave it out with drop_keys=[{key!r}]" if droppable else "")
            )
        return value


@dataclass(frozen=True)
class Branch:
    """A Dict or a Tuple."""

    name: str
    path: Path
    is_dict: bool
    parts: dict[Hashable, "Leaf | Branch"]
    dropped: tuple[Hashable, ...]

    def conform(self, value: Any) -> Any:
        if not self.is_dict:
            is_array = isinstance(value, np.ndarray) and value.ndim > 0
            if not (is_array or isinstance(value, tuple | list)) or len(value) != len(self.parts):
                expected = f"a tuple of {len(self.parts)}"
                raise InputError(f"{self.name}: expected {expected}, got {describe(value)}")
            return tuple(value)
        keys = list(self.parts)
        if not isinstance(value, Mapping):
            raise InputError(
                f"{self.name}: expected a dict with keys {keys}, got {describe(value)}"
            )
        if missing := [key for key in keys if key not in value]:
            raise InputError(
                f"{self.name}: key {missing[0]!r} is missing: expected {keys}, got {list(value)}"
            )
        if extra := [key for key in value if key not in self.parts and key not in self.dropped]:
            remedy = "Add it to the space"
            if self.name.startswith("observation"):
                path = (*self.path, extra[0]) if self.path else extra[0]
                remedy += f", or leave it out with drop_keys=[{path!r}]"
            raise InputError(
                f"{self.name}: the key {extra[0]!r} is not among the space's {keys}. {remedy}"
            )
        return dict.fromkeys(self.dropped) | {key: value[key] for key in keys}

    def codec_spec(self) -> tuple[Any, ...]:
        parts = tuple(part.codec_spec() for part in self.parts.values())
        kind = "dict" if self.is_dict else "tuple"
        return (kind, self.conform, tuple(self.parts), parts, len(parts) + len(self.dropped))

    def view(self, rows: NDArray[np.uint8]) -> Any:
        views = {key: part.view(rows) for key, part in self.parts.items()}
        return views if self.is_dict else tuple(views.values())


class Layout:
    """The row of one space: its leaves in the space's order, each aligned to its own dtype."""

    def __init__(
        self, space: Space, role: str, text_bytes: int, dropped: Sequence[Path] = ()
    ) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.nbytes = 0
        self.root = self._place(space, role, (), text_bytes, dropped)
        self.nbytes = _round_up(
            self.nbytes, max((x.dtype.alignment for x in self.leaves), default=1)
        )
        # A lone array keeps its own shape and dtype in the block; all else is a row of bytes.
        self.packed = type(self.root) is not Leaf
        self.shape = (self.nbytes,) if self.packed else self.leaves[0].shape
        self.dtype = np.dtype(np.uint8) if self.packed else self.leaves[0].dtype

    def _place(
        self, space: Space, role: str, path: Path, text_bytes: int, dropped: Sequence[Path]
    ) -> Leaf | Branch:
        name = label(role, path)
        if (parts := children(space)) is not None:
            nodes = {
                key: self._place(part, role, (*path, key), text_bytes, dropped)
                for key, part in parts.items()
            }
            gone = tuple(entry[-1] for entry in dropped if entry[:-1] == path)
            return Branch(name, path, isinstance(space, spaces.Dict), nodes, gone)
        leaf: Leaf
        if is_text(space):
            dtype: np.dtype[Any] = np.dtype(f"S{text_width(space, text_bytes)}")
            leaf = TextLeaf(name, path, space, dtype, (), self.nbytes)
        else:
            dtype = np.dtype(space.dtype).newbyteorder("=")
            shape = tuple(map(int, space.shape or ()))
            leaf = Leaf(name, path, space, dtype, shape, _round_up(self.nbytes, dtype.alignment))
        self.leaves.append(leaf)
        self.nbytes = leaf.offset + leaf.nbytes
        return leaf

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
