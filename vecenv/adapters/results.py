"""Checks for the parts of an env's result that no space describes."""

from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.layout import Leaf
from vecenv.validation import as_numbers, describe

_VALUES = {"reset": "(obs, info)", "step": "(obs, reward, terminated, truncated, info)"}


def conform_result(method: str, size: int, result: Any) -> tuple[Any, ...]:
    if isinstance(result, tuple | list) and len(result) == size:
        return tuple(result)
    counted = isinstance(result, tuple)
    message = f"{method} must return {_VALUES[method]}, got " + (
        f"{len(result)} values" if counted else describe(result)
    )
    if (counted and len(result) == 4) or (method == "reset" and not counted):
        message += ". That is the old Gym API: port the env to Gymnasium, or wrap it (Shimmy)"
    raise InputError(message)


class _Scalar(Leaf):
    """A reward or a flag, which envs also return as an array of one."""

    def conform(self, value: Any) -> Any:
        array = as_numbers(value, self.name)
        return super().conform(array.reshape(()) if array.size == 1 else array)


def scalar_codec(name: str, kind: type) -> _C.Codec:
    leaf = _Scalar(name, (), spaces.Space(), np.dtype(kind), (), 0)
    return _C.Codec(leaf.codec_spec(), leaf.nbytes)
