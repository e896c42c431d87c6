"""Where an env's action mask comes from, and the shape it must have.

The first source that an env has is used: an `action_masks()` method, the observation's
"action_mask" key, the info's "action_mask" key.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.layout import Leaf
from vecenv.rows.spaces import Space, mask_size
from vecenv.validation import as_numbers

KEY = "action_mask"


def mask_in_observation(observation_space: Space, choices: int) -> bool:
    """Whether the env's own space, dropped keys included, has a mask for `choices`."""
    if not isinstance(observation_space, spaces.Dict) or KEY not in observation_space.spaces:
        return False
    part = observation_space[KEY]
    parts = part.spaces if isinstance(part, spaces.Tuple) else (part,)
    return sum(math.prod(p.shape or ()) for p in parts) == choices > 0


class _Mask(Leaf):
    def conform(self, value: Any) -> Any:
        array = _flattened(value)
        if array.shape != self.shape:
            raise InputError(
                f"{KEY}: expected {self.shape[0]} entries, one for each choice of action, got "
                f"{array.size}. If it is not such a mask, give it another name in a wrapper"
            )
        return super().conform(array)


def _flattened(mask: Any) -> Any:
    """Gymnasium gives a MultiDiscrete one mask for each entry; a row holds them side by side."""
    if isinstance(mask, tuple | list) and mask and hasattr(mask[0], "__len__"):
        return np.concatenate([_flattened(part) for part in mask])
    return as_numbers(mask, KEY).ravel()


def mask_codec(action_space: Space, row_choices: int) -> _C.Codec:
    """Packs a mask for `action_space` at the start of a row of `row_choices`."""
    choices = mask_size(action_space) if row_choices else 0
    leaf = _Mask(KEY, (), spaces.Space(), np.dtype(np.bool_), (choices,), 0)
    return _C.Codec(leaf.codec_spec(), row_choices)
