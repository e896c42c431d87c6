"""Checks for the parts of an env's result that no space describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.nodes import Leaf
from vecenv.validation import as_numbers, describe

_VALUES = {"reset": "(obs, info)", "step": "(obs, reward, terminated, truncated, info)"}


def conform_result(method: str, size: int, result: Any) -> tuple[Any, ...]:
    """What the env's `reset` or `step` returned, as a tuple of `size` values."""
    if isinstance(result, tuple | list) and len(result) == size:
        return tuple(result)
    if isinstance(result, tuple):
        got, is_old_api = f"{len(result)} values", len(result) == 4
    else:
        got, is_old_api = describe(result), method == "reset"
    message = f"{method} must return {_VALUES[method]}, got {got}"
    if is_old_api:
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


class _Reward(_Scalar):
    def conform(self, value: Any) -> Any:
        if as_numbers(value, self.name).size > 1:
            raise InputError(
                f"reward: expected shape (), got {describe(value)}. To learn from the sum of "
                "several agents' rewards, have your factory return "
                "gymnasium.wrappers.TransformReward(env, sum). To give each agent its own, make "
                "it a PettingZoo parallel env"
            )
        return super().conform(value)


def reward_codec(divert: Callable[[NDArray[Any]], None] | None = None) -> _C.Codec:
    """`divert` takes any reward of several numbers, for which the row then gets 0."""
    leaf = _Reward("reward", (), spaces.Space(), np.dtype(np.float64), (), 0)
    kind, conform, *rest = leaf.codec_spec()

    def diverting(value: Any) -> Any:
        if divert and (array := as_numbers(value, "reward")).size > 1:
            divert(array)
            value = 0.0
        return conform(value)

    return _C.Codec((kind, diverting, *rest), leaf.nbytes)
