"""Everyday NumPy that Numba lacks. rewriting.py puts these in place of NumPy's own."""

from typing import Any

import numpy as np
from numba import njit
from numba.core import types
from numba.extending import overload

from vecenv.jit.compiler.messages import mistake


def _is_given(argument: Any) -> bool:
    return not (argument is None or isinstance(argument, types.NoneType | types.Omitted))


def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Compiled, it also takes one number as `a`."""
    return np.clip(a, a_min, a_max)


@overload(clip, strict=False)
def _compiled_clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if not isinstance(a, types.Number):
        return lambda a, a_min, a_max: np.clip(a, a_min, a_max)
    if not _is_given(a_min):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if not _is_given(a_max):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


def choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    """Compiled, it makes the same draws as NumPy's."""
    return rng.choice(a, size, replace, p)


@overload(choice, strict=False)
def _compiled_choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if _is_given(size) and not isinstance(size, types.Integer):
        raise mistake("rng.choice takes one number as its size here: reshape what it returns")
    if isinstance(a, types.Integer):
        if _is_given(size):
            draw = _several_weighted if _is_given(p) else _several
            return lambda rng, a, size=None, replace=True, p=None: draw(rng, a, size, replace, p)
        if _is_given(p):
            return lambda rng, a, size=None, replace=True, p=None: _weighted(rng, a, p)
        return lambda rng, a, size=None, replace=True, p=None: _one(rng, a)

    if isinstance(a, types.RangeType):
        raise mistake("rng.choice cannot take a range here: write rng.integers(low, high)")

    def from_items(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        return np.asarray(a)[choice(rng, len(a), size, replace, p)]

    return from_items


@njit
def _one(rng: Any, count: int) -> Any:
    if count < 1:
        raise ValueError("rng.choice has nothing to choose from")
    return rng.integers(0, count)


@njit
def _weighted(rng: Any, count: int, p: Any) -> Any:
    weights = np.asarray(p).astype(np.float64)
    if len(weights) != count or (weights < 0).any() or not abs(weights.sum() - 1) < 1e-3:
        raise ValueError("rng.choice needs a probability for each item, and their sum must be 1")
    totals = weights.cumsum()
    return np.searchsorted(totals / totals[-1], rng.random(), side="right")


@njit
def _several_weighted(rng: Any, count: int, size: int, replace: bool, p: Any) -> Any:
    if not replace:
        raise ValueError("compiled, rng.choice cannot take both p and replace=False")
    return np.array([_weighted(rng, count, p) for _ in range(size)])


@njit
def _several(rng: Any, count: int, size: int, replace: bool, p: None) -> Any:
    if replace:
        return np.array([_one(rng, count) for _ in range(size)])
    if size > count:
        raise ValueError("rng.choice cannot take more items than there are with replace=False")
    if count > 10_000 and size > count // 50:  # where NumPy changes its method
        items = np.arange(count)
        _shuffle_from(rng, items, max(count - size, 1))
        return items[count - size :].copy()
    chosen = np.empty(size, np.int64)
    for place in range(size):  # Floyd's algorithm
        highest = count - size + place
        item = rng.integers(0, highest + 1)
        chosen[place] = highest if item in chosen[:place] else item
    _shuffle_from(rng, chosen, 1)
    return chosen


@njit
def _shuffle_from(rng: Any, items: Any, first: int) -> None:
    for last in range(len(items) - 1, first - 1, -1):
        other = rng.integers(0, last + 1)
        items[last], items[other] = items[other], items[last]
