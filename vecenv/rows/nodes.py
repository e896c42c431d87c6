"""The parts of a layout: where a value lies in a row, and how it is checked.

The C codec packs the common cases. For the rest it calls a node's `conform`, which returns the
value in plain form or raises the error that the user reads.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.errors import InputError
from vecenv.rows.spaces import Path, Space, drop_keys_for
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
    outer: tuple[int, ...] = ()  # the axes of `shape` that count the items of Sequences and Graphs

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
        """For `_C.Codec`: kind, conform, offset, dtype, shape, ready-made scalars, first value."""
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
        if length > (width := self.dtype.itemsize):
            if isinstance(self.space, spaces.Text):
                remedy = "Raise the Text space's max_length"
            else:
                remedy = f"Pass text_bytes={length} or more"
            if self.path and self.name.startswith("observation"):
                remedy += f", or leave it out with {drop_keys_for(self.path)}"
            raise InputError(
                f"{self.name}: a string of {length} bytes does not fit its field of {width}. "
                + remedy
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
                remedy += f", or leave it out with {drop_keys_for((*self.path, extra[0]))}"
            raise InputError(
                f"{self.name}: the key {extra[0]!r} is not among the space's {keys}. {remedy}"
            )
        return dict.fromkeys(self.dropped) | {key: value[key] for key in keys}

    def codec_spec(self) -> tuple[Any, ...]:
        """For `_C.Codec`: kind, conform, keys, their specs, and how many keys a value has."""
        parts = tuple(part.codec_spec() for part in self.parts.values())
        kind = "dict" if self.is_dict else "tuple"
        return (kind, self.conform, tuple(self.parts), parts, len(parts) + len(self.dropped))

    def view(self, rows: NDArray[np.uint8]) -> Any:
        views = {key: part.view(rows) for key, part in self.parts.items()}
        return views if self.is_dict else tuple(views.values())
