"""Where an env's action mask comes from, and the shape it must have.

The first source that an env has is used: an `action_masks()` method, the observation's
"action_mask" key, the info's "action_mask" key.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.nodes import Leaf
from vecenv.rows.spaces import Space, children, mask_size
from vecenv.validation import as_numbers

KEY = "action_mask"


def mask_in_observation(observation_space: Space, choices: int) -> bool:
    """Whether the env's own space, dropped keys included, has a mask for `choices`."""
    if not isinstance(observation_space, spaces.Dict) or KEY not in observation_space.spaces:
        return False
    return choices > 0 and _entries(observation_space[KEY]) == choices


def own_choices(action_spaces: Iterable[Space], size: int) -> NDArray[np.bool_] | None:
    """For each agent, which of `size` choices are no padding. None if all have equally many."""
    counts = [mask_size(space) for space in action_spaces]
    if len(set(counts)) <= 1:
        return None
    return np.arange(size) < np.array(counts)[:, None]


def _entries(space: Space) -> int:
    parts = children(space)
    return math.prod(space.shape or ()) if parts is None else sum(map(_entries, parts.values()))


class _Mask(Leaf):
    """An action mask. Its `space` is the action space."""

    def conform(self, value: Any) -> Any:
        array = _side_by_side(value, self.space)
        if array.shape != self.shape:
            bits = " (two for each bit: may it be 0, may it be 1)"
            raise InputError(
                f"{KEY}: expected {self.shape[0]} entries, one for each choice of action"
                f"{bits if isinstance(self.space, spaces.MultiBinary) else ''}, got {array.size}. "
                "If it is not such a mask, give it another name in a wrapper"
            )
        return super().conform(array)


def _side_by_side(mask: Any, space: Space) -> NDArray[Any]:
    """Gymnasium nests a mask like its space, with None for a part that has none."""
    if mask is None:
        return np.ones(mask_size(space), np.bool_)
    parts = children(space)
    if parts and isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in parts]:
            raise InputError(f"{KEY}: the key {unknown[0]!r} is not among the action's {[*parts]}")
        return np.concatenate([_side_by_side(mask.get(key), part) for key, part in parts.items()])
    nested = isinstance(mask, tuple | list) and not any(map(np.isscalar, mask))
    if parts and nested and len(mask) == len(parts):
        return np.concatenate(list(map(_side_by_side, mask, parts.values())))
    flat = _flattened(mask)
    if isinstance(space, spaces.MultiBinary) and 2 * flat.size == mask_size(space):
        if flat.dtype == np.bool_:  # the bits that may be 1
            return np.stack([np.ones_like(flat), flat], 1).ravel()
        if flat.dtype == np.int8:  # as for MultiBinary.sample: each bit's value, or 2 for either
            return np.stack([flat != 1, flat != 0], 1).ravel()
    return flat


def _flattened(mask: Any) -> NDArray[Any]:
    if isinstance(mask, tuple | list) and mask and hasattr(mask[0], "__len__"):
        return np.concatenate([_flattened(part) for part in mask])
    return as_numbers(mask, KEY).ravel()


def mask_codec(action_space: Space, row_choices: int) -> _C.Codec:
    """Packs a mask for `action_space` at the start of a row of `row_choices`."""
    choices = mask_size(action_space) if row_choices else 0
    leaf = _Mask(KEY, (), action_space, np.dtype(np.bool_), (choices,), 0)
    # Not leaf.codec_spec(), which would describe an action of that space instead of its mask.
    return _C.Codec(("array", leaf.conform, 0, leaf.dtype, leaf.shape, (), 0), row_choices)
