"""Checks of users' numbers and arrays: convert by value, or say exactly what is wrong."""

import math
import numbers
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.errors import InputError


def describe(value: object) -> str:
    """A short account of a value for an error message."""
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def as_numbers(value: Any, name: str) -> NDArray[Any]:
    """`value` as an array of real numbers, in whatever shape and dtype it has."""
    if getattr(value, "requires_grad", False):
        value = value.detach()
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except Exception as error:
        raise InputError(f"{name}: expected numbers, got {describe(value)} ({error})") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name}: expected numbers, got {describe(value)}")
    return array


def require_shape(array: NDArray[Any], shape: tuple[int, ...], name: str) -> None:
    if array.shape != shape:
        got = f"shape {array.shape}" if array.ndim else f"the scalar {array.item()!r}"
        raise InputError(f"{name}: expected shape {shape}, got {got}")


def cast(array: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """A plain copy in `dtype`. Floats may round; no other change of value is allowed."""
    with np.errstate(all="ignore"):
        result = np.array(array, dtype=dtype, order="C")
        if dtype.kind == "f":
            changed = np.isinf(result) & ~np.isinf(array)
        else:
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            if array.dtype.kind == "f":
                # Too large a float may saturate, and so come back equal.
                limit = 2.0 ** (8 * dtype.itemsize - (dtype.kind == "i"))
                changed |= (array.astype(np.float64) >= limit) | np.isinf(array)
    if changed.any():
        index = tuple(np.argwhere(changed)[0].tolist())
        where = f" at {list(index)}" if index else ""
        raise InputError(f"{name}: expected {dtype}, got {array[index]}{where}, which does not fit")
    return result


def require_int(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """`value` as an int, refused unless it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < low:
        raise InputError(f"{name} must be a whole number of at least {low}, got {value!r}")
    if int(value) > high:
        raise InputError(f"{name} must be at most {high:,}, got {int(value):,}")
    return int(value)
