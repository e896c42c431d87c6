"""What a network learns from: runs of consecutive steps, and the targets made from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Inputs = Sequence[NDArray[Any]]  # what features.py makes of some rows' observations
Flags = NDArray[np.bool_]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Array = TypeVar("Array")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Segments(Generic[Array]):
    """Arrays of shape (segments, steps, ...). A step is an observation, its action and result."""

    inputs: list[Array]
    state: Array  # (segments, ...): the recurrent state before step 0, and before its `first`
    first: Array
    live: Array  # the sample counts in the loss
    action_mask: Array
    discrete: Array
    continuous: Array
    log_probs: Array  # under the policy that drew the action
    values: Array
    version: Array  # how many updates that policy had had
    rewards: Array
    dones: Array  # the episode ended with this step
    next_values: Array  # the value of what followed: 0 after a termination
    rows: Array  # (segments,): the row of the envs that played each

    def map(self, function: Callable[..., Other], *args: Any) -> "Segments[Other]":
        """`function(array, *args)` for each array."""
        return self.with_arrays([function(array, *args) for array in self.arrays()])

    def arrays(self) -> list[Array]:
        return [*self.inputs, *(array for k, array in vars(self).items() if k != "inputs")]

    def with_arrays(self, arrays: Sequence[Other]) -> "Segments[Other]":
        """These in place of `self.arrays()`."""
        return Segments(list(arrays[: len(self.inputs)]), *arrays[len(self.inputs) :])


class Samples(NamedTuple):
    """Segments, with a target for the actor and one for the critic at each step."""

    segments: Segments[Any]
    advantages: Any
    returns: Any


class Minibatches(NamedTuple):
    """The members of each gradient step of an update."""

    members: Indices  # (steps, members)
    by_sample: bool = False  # they number the batch's samples, not its segments
