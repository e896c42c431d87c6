"""Experience, kept by row id in segments of fixed length.

Each row fills a segment of its own and starts another when that is complete, so rows may advance at
different rates: a player only on its turns, and no update waits for a pool's slowest worker.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecenv import _C
from vecenv.train.collect.actor import Turn
from vecenv.train.collect.lag import LagLimit
from vecenv.train.collect.state import State, from_tensor, load_into, to_tensor
from vecenv.train.metrics.names import SampleCounts
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Indices, Segments
from vecenv.train.runtime.transfer import download


class Storage:
    def __init__(self, policy: Policy, rows: int, batch: int, length: int) -> None:
        """`batch` is the segments in an update, and `length` the steps in a segment."""
        self.batch, self.length = batch, length
        # Only a pool has one. Elsewhere a sample is old because its agent waits for its turn or for
        # the next game, and dropping those would drop the ends of episodes.
        self.lag_limit: LagLimit | None = None
        self.dropped_stale = self.dropped_lost = 0
        # An open segment for each row, and a batch of complete ones plus one step's overshoot.
        capacity = 2 * rows + batch
        inputs = policy.description.blank_inputs(1)

        def steps(dtype: DTypeLike, *shape: int) -> Any:
            return self._zeros((capacity, self.length, *shape), dtype)

        def on_host(dtype: DTypeLike, *names: str) -> dict[str, NDArray[Any]]:
            return {name: np.zeros((capacity, self.length), dtype) for name in names}

        (state,) = download(policy.initial_state(1))
        self.data: Segments[Any] = Segments(
            inputs=[steps(part.dtype, *part.shape[1:]) for part in inputs],
            state=self._zeros((capacity, *state.shape[1:]), state.dtype),
            action_mask=steps(np.bool_, policy.actions.num_logits),
            discrete=steps(np.int64, policy.actions.num_discrete),
            continuous=steps(np.float32, policy.actions.num_continuous),
            log_probs=steps(np.float32),
            rows=np.zeros(capacity, np.int64),
            **on_host(np.int64, "version"),
            **on_host(np.bool_, "first", "live", "dones"),
            **on_host(np.float32, "values", "rewards", "next_values"),
        )
        data = self.data
        data.action_mask[:] = True  # until an env gives a mask; from then on every batch has one
        self.outcome_fields = (data.rewards, data.dones, data.next_values)
        self.host_fields = (data.first, data.live, data.version, data.values)
        self.network_fields = (data.discrete, data.continuous, data.log_probs, *data.inputs)
        self.action_fields = self.host_fields + self.network_fields
        # A place counts steps through all the segments: segment * length + step.
        self.starts = np.arange(rows) * self.length  # of each row's open segment
        self.filled = np.zeros(rows, np.int64)  # how many actions are in that segment
        self._append = partial(_C.append_step, self.starts, self.filled)
        self._amend = partial(_C.amend_step, self.starts, self.filled)
        self.complete = np.arange(0)  # segments, the oldest first
        self.free = np.arange(rows, capacity)
        self.version = 0
        self.versions = np.zeros(rows, np.int64)  # `version`, for each row

    def _zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """For a field that only the network reads."""
        return np.zeros(shape, dtype)

    def add_actions(self, ids: Indices, turn: Turn, decision: Decision) -> None:
        """Begin a step in each of these rows."""
        filled = self.filled if len(ids) == len(self.filled) else self.filled[ids]
        if self.data.state.size and np.count_nonzero(filled) < len(ids):
            opening = filled == 0
            state = turn.state if opening.all() else turn.state[opening]
            self.data.state[self.starts[ids[opening]] // self.length] = state
        on_host = (turn.first, turn.live, self.versions[: len(ids)], decision.values)
        for_network = (decision.discrete, decision.continuous, decision.log_probs, *turn.inputs)
        self._append(ids, self.action_fields, on_host + for_network)
        if turn.action_mask is not None:
            self._amend(ids, (self.data.action_mask,), (turn.action_mask,))

    def add_outcomes(
        self,
        ids: Indices,
        rewards: NDArray[Any],
        dones: Flags,
        values: NDArray[Any],
        lost: Flags | None,
    ) -> None:
        """Finish the step that these rows began. `values` are those of what followed it.

        A `lost` step never had its result, because its worker was replaced.
        """
        most_filled = self._amend(ids, self.outcome_fields, (rewards, dones, values))
        if lost is not None and np.count_nonzero(lost):
            self.drop_last_steps(ids[lost])
        if most_filled == self.length:
            self.close_segments(ids)

    def close_segments(self, ids: Indices) -> None:
        """Give a new segment to each of these rows that has filled its own. At least one has."""
        ids = ids[self.filled[ids] == self.length]
        count = len(ids)
        segments = self.starts[ids] // self.length
        self.data.rows[segments] = ids
        self.complete = np.concatenate([self.complete, segments])
        self.starts[ids] = self.free[-count:] * self.length
        self.free = self.free[:-count]
        self.filled[ids] = 0

    def drop_last_steps(self, ids: Indices) -> None:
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
            limit.dropped.add(data.rows[complete], stale, data.dones[complete])

    def complete_outcomes(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The rewards and the next values of every live sample in a complete segment."""
        data, live = self.data, self.data.live[self.complete]
        return data.rewards[self.complete][live], data.next_values[self.complete][live]

    def multiply_values(self, factor: float) -> None:
        """When the critic's predictions have been multiplied."""
        self.data.values[:] *= factor
        self.data.next_values[:] *= factor

    def take(self) -> Segments[Any]:
        """The oldest complete segments. What is added from now on belongs to the next policy.

        Short of a batch it takes none, which is a rank's share of an update that another began.
        """
        count = self.batch if len(self.complete) >= self.batch else 0
        taken, self.complete = self.complete[:count], self.complete[count:]
        self.free = np.concatenate([self.free, taken])
        self.version += 1
        self.versions[:] = self.version
        segments = self._select(taken)
        if self.lag_limit:
            self.lag_limit.kept.add(segments.rows, segments.live, segments.dones)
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

    def state_dict(self) -> State:
        """The segments that no update has taken: the open ones by row, then the complete ones."""
        opened = self.starts[self.filled > 0] // self.length
        segments = np.concatenate([opened, self.complete])
        return {
            "version": self.version,
            "filled": to_tensor(self.filled),
            "complete": len(self.complete),
            "fields": [to_tensor(field[segments]) for field in self._fields()],
        }

    def load_state_dict(self, state: State) -> None:
        """Into a storage that has no steps, in which each row's open segment has its number."""
        self.versions[:] = self.version = state["version"]
        load_into(self.filled, state["filled"])
        self.complete, self.free = np.split(self.free, [state["complete"]])
        segments = np.concatenate([np.flatnonzero(self.filled), self.complete])
        for field, values in zip(self._fields(), state["fields"], strict=True):
            field[segments] = from_tensor(values, field, len(segments))

    def _fields(self) -> tuple[NDArray[Any], ...]:
        data = self.data
        return (data.state, data.rows, data.action_mask, *self.action_fields, *self.outcome_fields)

    def _select(self, segments: Indices) -> Segments[Any]:
        return self.data.map(np.ndarray.take, segments, 0)

    def lag(self, taken: Segments[Any]) -> int:
        """How many updates before the last `take` its oldest live sample was drawn."""
        newest = self.version - 1
        return newest - int(taken.version[taken.live].min(initial=newest))


class LockstepStorage(Storage):
    """For rows that are always live, and that all fill one segment for each update.

    That holds for native envs of one agent, outside a pool. Each row then keeps its segment, and
    nothing is copied.
    """

    def __init__(self, policy: Policy, rows: int, length: int) -> None:
        super().__init__(policy, rows, rows, length)
        self.segments: Segments[Any] = self.data.map(operator.getitem, slice(rows))
        self.all_rows = np.arange(rows)
        self.segments.rows[:] = self.all_rows
        self.counts = SampleCounts(rows * length, dropped_stale=0, dropped_lost=0, waiting=0)

    def close_segments(self, ids: Indices) -> None:
        self.complete = self.all_rows
        self.filled.fill(0)

    def has_batch(self) -> bool:
        return bool(len(self.complete))

    def take(self) -> Segments[Any]:
        """A view, which holds until the next step is added."""
        self.complete = self.all_rows[:0]
        self.version += 1
        self.versions.fill(self.version)
        return self.segments

    def count_samples(self, taken: Segments[Any] | None) -> SampleCounts:
        return self.counts

    def lag(self, taken: Segments[Any]) -> int:
        return 0
