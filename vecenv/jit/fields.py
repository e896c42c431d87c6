"""A state, an observation or an action, as the uncompiled methods of a JitEnv see it.

They behave as compiled code does, so that both give the same episodes. Above all, a number that is
read is a plain int, float or bool, however narrow the field that holds it. NumPy's own scalars
would go on computing in that narrow type, and Numba's would not.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.errors import suggest

NOT_WHOLE = (
    "{} holds whole numbers, but was given a fraction. Give it the dtype 'f8', or write int(...)"
)
_PYTHON_TYPES: dict[type, type] = {
    np.bool_: bool,
    **dict.fromkeys((np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32), int),
    **dict.fromkeys((np.float32, np.float64), float),
}


def no_such_field(
    owner: str, name: object, known: Collection[Hashable], is_constant: bool = False
) -> str:
    if is_constant:
        return f"{owner}.{name} cannot change. Declare what changes in `state` or in `parameters`"
    remedy = ". Declare a new one in the class's `state`" if owner == "self" else ""
    listed = ", ".join(map(str, known)) or "none"
    return f"{owner} has no field {name!r}.{suggest(name, known)} It has: {listed}{remedy}"


def _number(value: Any) -> Any:
    """A NumPy scalar as Python's own. A uint64 stays one, as it does in compiled code."""
    convert = _PYTHON_TYPES.get(type(value))
    return convert(value) if convert else value


class Array(np.ndarray[Any, Any]):
    def __getitem__(self, index: Any) -> Any:
        return _number(super().__getitem__(index))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """A subclass's `sum()` would otherwise be an array with no axes."""
        return array.view(Array) if array.ndim else _number(np.asarray(array)[()])

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Fields:
    """Named arrays, which are read and set as attributes or as items. One with no axes is a number.

    `find` gives the array, or the nested Fields, of one of `keys`.
    """

    __slots__ = ("_find", "_found", "_keys", "_name")
    _name: str
    _keys: Collection[Hashable]
    _find: Callable[[Any], Any]
    _found: dict[Hashable, Any]

    def __init__(self, name: str, keys: Collection[Hashable], find: Callable[[Any], Any]) -> None:
        for slot, value in {"_name": name, "_keys": keys, "_find": find, "_found": {}}.items():
            object.__setattr__(self, slot, value)

    def _field(self, key: Hashable) -> Any:
        if key not in self._found:
            if key not in self._keys:
                raise _NoSuchFieldError(no_such_field(self._name, key, self._keys))
            found = self._find(key)
            has_axes = isinstance(found, np.ndarray) and found.ndim
            self._found[key] = found.view(Array) if has_axes else found
        return self._found[key]

    def __getitem__(self, key: Hashable) -> Any:
        field = self._field(key)
        return _number(field[()]) if type(field) is np.ndarray else field

    def __setitem__(self, key: Hashable, value: Any) -> None:
        field = self._field(key)
        if isinstance(field, Fields):
            raise TypeError(f"{self._name}[{key!r}] has fields of its own: set each of those")
        if type(value) is not int and not field.ndim and field.dtype.kind in "iu":
            if isinstance(value, float | np.floating) and not (
                math.isfinite(value) and value % 1 == 0
            ):
                raise ValueError(NOT_WHOLE.format(f"{self._name}.{key}"))
            value = int(value)  # NumPy refuses an int that does not fit, but wraps its own scalars
        field[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in Fields.__slots__:  # while a copy is being made
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return of_nested, (self._name, {key: self._field(key) for key in self._keys})

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{key}={self[key]!r}' for key in self._keys)})"


class _NoSuchFieldError(AttributeError, LookupError):
    pass


def of_record(name: str, record: NDArray[np.void]) -> Fields:
    """Of a structured array with one item."""
    return Fields(name, record.dtype.fields or (), lambda key: record[key][0, ...])


def of_nested(name: str, value: Any) -> Any:
    """Of a space's nesting of arrays. A lone array stays an array."""
    if isinstance(value, np.ndarray):
        return value.view(Array) if value.ndim else value
    if isinstance(value, Fields):
        return value
    parts = value if isinstance(value, Mapping) else dict(enumerate(value))
    return Fields(name, parts, lambda key: of_nested(f"{name}[{key!r}]", parts[key]))
