"""Experience, kept by row id in segments of fixed length.

Each row fills a segment of its own and starts another when that is complete, so rows may advance at
different rates: a player only on its turns, and no update waits for a pool's slowest worker.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.train.collect.actor import Indices, Turn
from vecenv.train.collect.lag import LagLimit
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.runtime.transfer import download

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

    def map(self, function: Callable[..., Other], *args: Any) -> "Segments[Other]":
        """`function(array, *args)` for each array."""
        return self.with_arrays([function(array, *args) for array in self.arrays()])

    def arrays(self) -> list[Array]:
        return [*self.inputs, *(array for k, array in vars(self).items() if k != "inputs")]

    def with_arrays(self, arrays: Sequence[Other]) -> "Segments[Other]":
        """These in place of `self.arrays()`."""
        return Segments(list(arrays[: len(self.inputs)]), *arrays[len(self.inputs) :])


@dataclass(frozen=True)
class BatchShape:
    """The sizes of an update, in segments."""

    batch: int
    minibatch: int


def batch_shape(config: Config, rows: int) -> tuple[BatchShape, str | None]:
    """The sizes that `config` asks for, and a note if the minibatch had to change."""
    length = config.segment_length
    samples = config.batch_size or rows * length
    if samples % length or samples < rows * length:
        raise InputError(
            f"batch_size={samples} must be a multiple of segment_length={length}, and hold a "
            f"segment from each of the {rows} agents: at least {rows * length}"
        )
    batch = samples // length
    small = [n for n in range(1, math.isqrt(batch) + 1) if batch % n == 0]
    divisors = small + [batch // n for n in small]
    minibatch = min(divisors, key=lambda n: abs(math.log(n * length / config.minibatch_size)))
    note = None
    if minibatch * length != config.minibatch_size:
        note = (
            f"minibatch_size is {minibatch * length}, not {config.minibatch_size}: it must be "
            f"whole segments of {length} and divide the batch of {samples}"
        )
    return BatchShape(batch, minibatch), note


class SampleCounts(NamedTuple):
    """What has become of the steps that were taken. Each is a metric of that name."""

    samples: int  # that this update learns from
    dropped_stale: int  # since the last update, for being older than max_lag
    dropped_lost: int  # since the last update, because a worker's restart lost their result
    waiting: int  # for a later update


class Storage:
    def __init__(self, policy: Policy, config: Config, rows: int, batch: int) -> None:
        self.length = config.segment_length
        # Only a pool has one. Elsewhere a sample is old because its agent waits for its turn or for
        # the next game, and dropping those would drop the ends of episodes.
        self.lag_limit: LagLimit | None = None
        self.dropped_stale = self.dropped_lost = 0
        self.batch = batch
        # An open segment for each row, and a batch of complete ones plus one step's overshoot.
        capacity = 2 * rows + batch
        inputs = policy.features.blank(1)

        def steps(dtype: DTypeLike, *shape: int) -> Any:
            return self._zeros((capacity, self.length, *shape), dtype)

        def books(dtype: DTypeLike, *names: str) -> dict[str, NDArray[Any]]:
            return {name: np.zeros((capacity, self.length), dtype) for name in names}

        (state,) = download(policy.initial_state(1))
        self.data: Segments[Any] = Segments(
            inputs=[steps(part.dtype, *part.shape[1:]) for part in inputs],
            state=self._zeros((capacity, *state.shape[1:]), state.dtype),
            action_mask=steps(np.bool_, policy.actor.num_logits),
            discrete=steps(np.int64, policy.actor.num_discrete),
            continuous=steps(np.float32, policy.actor.num_continuous),
            log_probs=steps(np.float32),
            **books(np.int64, "version"),
            **books(np.bool_, "first", "live", "dones"),
            **books(np.float32, "values", "rewards", "next_values"),
        )
        data = self.data
        data.action_mask[:] = True  # until an env gives a mask; from then on every batch has one
        self.outcome_fields: tuple[Any, ...] = (data.rewards, data.dones, data.next_values)
        self.action_fields: tuple[Any, ...] = (
            *(data.first, data.live, data.version),
            *(data.discrete, data.continuous, data.log_probs, data.values),
            *data.inputs,
        )
        # A place counts steps through all the segments: segment * length + step.
        self.starts = np.arange(rows) * self.length  # of each row's open segment
        self.filled = np.zeros(rows, np.int64)  # how many actions are in that segment
        self._append = partial(_C.append_step, self.starts, self.filled)
        self._amend = partial(_C.amend_step, self.starts, self.filled)
        self.owners = np.zeros(capacity, np.int64)  # the row that filled each complete segment
        self.taken = np.arange(0)
        self.complete = np.arange(0)  # segments, the oldest first
        self.free = np.arange(rows, capacity)
        self.version = 0
        self.versions = np.zeros(rows, np.int64)  # `version`, for each row

    def _zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """For a field that only the network reads."""
        return np.zeros(shape, dtype)

    def add_actions(
        self, batch: Batch | Turn, inputs: Sequence[NDArray[Any]], state: Any, decision: Decision
    ) -> None:
        """Begin a step for a batch's rows. `state` is the recurrent state before it."""
        ids = batch.ids
        if self.data.state.size and np.count_nonzero(filled := self.filled[ids]) < len(ids):
            opening = filled == 0
            state = state if opening.all() else state[opening]
            self.data.state[self.starts[ids[opening]] // self.length] = (
                state if isinstance(state, np.ndarray) else state.numpy()
            )
        values = (batch.first, batch.mask, self.versions[: len(ids)], *decision[:4], *inputs)
        self._append(ids, self.action_fields, values)
        if batch.action_mask is not None:
            self._amend(ids, (self.data.action_mask,), (batch.action_mask,))

    def add_outcomes(
        self,
        ids: Indices,
        rewards: NDArray[Any],
        dones: NDArray[np.bool_],
        next_values: NDArray[Any],
        lost: NDArray[np.bool_],
    ) -> None:
        """Finish the step that these rows began. A `lost` one never had its result."""
        most_filled = self._amend(ids, self.outcome_fields, (rewards, dones, next_values))
        if np.count_nonzero(lost):
            self._drop_last_steps(ids[lost])
        if most_filled == self.length:
            ids = ids[self.filled[ids] == self.length]
            count = len(ids)
            self.owners[segments := self.starts[ids] // self.length] = ids
            self.complete = np.concatenate([self.complete, segments])
            self.starts[ids], self.free = self.free[-count:] * self.length, self.free[:-count]
            self.filled[ids] = 0

    def _drop_last_steps(self, ids: Indices) -> None:
        ids = ids[self.filled[ids] > 0]
        live, places = self.data.live.ravel(), self.starts[ids] + self.filled[ids] - 1
        self.dropped_lost += int(np.count_nonzero(live[places]))
        live[places] = False

    def has_batch(self) -> bool:
        """Whether enough segments are complete, not counting any with nothing to learn from."""
        if len(complete := self.complete) < self.batch:
            return False
        if self.lag_limit:
            self._drop_stale(self.lag_limit)
        live = self.data.live.take(complete, 0)
        if np.count_nonzero(live) < live.size:
            useful = live.any(1)
            self.complete = complete[useful]
            self.free = np.concatenate([self.free, complete[~useful]])
        return len(self.complete) >= self.batch

    def _drop_stale(self, limit: LagLimit) -> None:
        data, complete, oldest = self.data, self.complete, self.version - limit.max_lag
        if data.version[complete, 0].min() < oldest:
            stale = data.live[complete] & (data.version[complete] < oldest)
            data.live[complete] &= ~stale
            self.dropped_stale += int(np.count_nonzero(stale))
            limit.dropped.add(self.owners[complete], stale, data.dones[complete])

    def take(self) -> Segments[Any]:
        """The oldest complete segments. What is added from now on belongs to the next policy.

        Short of a batch it takes none, which is a rank's share of an update that another began.
        """
        count = self.batch if len(self.complete) >= self.batch else 0
        taken, self.complete = self.complete[:count], self.complete[count:]
        self.taken, self.free = taken, np.concatenate([self.free, taken])
        self.version += 1
        self.versions[:] = self.version
        segments = self._select(taken)
        if self.lag_limit:
            self.lag_limit.kept.add(self.owners[taken], segments.live, segments.dones)
            if self.dropped_stale:
                self.lag_limit.warn_if_much_is_dropped()
        return segments

    def count_samples(self, taken: Segments[Any] | None) -> SampleCounts:
        """Call this once an update, with what that update took from this storage, if anything."""
        live, waiting = self.data.live, 0
        if len(self.complete) or np.count_nonzero(self.filled):
            is_filled = np.arange(self.length) < self.filled[:, None]
            waiting = int(np.count_nonzero(live[self.starts // self.length] & is_filled))
            waiting += int(np.count_nonzero(live[self.complete]))
        samples = int(np.count_nonzero(taken.live)) if taken else 0
        counts = SampleCounts(samples, self.dropped_stale, self.dropped_lost, waiting)
        self.dropped_stale = self.dropped_lost = 0
        return counts

    def _select(self, segments: Indices) -> Segments[Any]:
        return self.data.map(np.ndarray.take, segments, 0)

    def lag(self, taken: Segments[Any]) -> int:
        """How many updates before the last `take` its oldest live sample was drawn."""
        newest = self.version - 1
        return newest - int(taken.version[taken.live].min(initial=newest))
