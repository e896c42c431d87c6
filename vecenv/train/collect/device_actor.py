"""A Recorder on a GPU. A step sends one buffer there, and brings back only the actions."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecenv.config.settings import Config
from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.actor import Indices, Inputs
from vecenv.train.collect.device_storage import DeviceStorage, Step
from vecenv.train.collect.recorder import Recorder
from vecenv.train.collect.storage import Segments
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.ranks.base import Ranks
from vecenv.train.runtime.transfer import download

_NOT_FETCHED = np.empty(0, np.float32)


class _States:
    """Every row's recurrent state. On the host, some rows' ids stand for theirs."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, ids: Indices) -> Indices:
        return ids

    def __setitem__(self, _: Indices, step: Step) -> None:
        # Not in place: a final value that was postponed needs the state as it was.
        if self.tensor.numel():
            self.tensor = self.tensor.index_copy(0, step.ids, step.next_state)


class DeviceRecorder(Recorder):
    """Its Decisions have tickets for `values`, and the whole Step for `next_state`."""

    storage: DeviceStorage

    def __init__(
        self,
        config: Config,
        policy: Policy,
        spec: SpaceSpec,
        storage: DeviceStorage,
        seed: int,
        ranks: Ranks,
    ) -> None:
        super().__init__(config, policy, spec, storage, seed, ranks, None)
        self.states, self.act = _States(self.states), self._act

    def _act(
        self,
        inputs: Inputs,
        state: Any,
        first: NDArray[np.bool_] | None,
        action_mask: NDArray[np.bool_] | None,
        generator: torch.Generator | None,
    ) -> Decision:
        starts = first if first is not None and np.count_nonzero(first) else None
        ids, starts, mask, *parts = self.storage.upload(state, starts, action_mask, *inputs)
        state = self.states.tensor.index_select(0, ids)
        distribution, values, next_state = self.policy.step_on_device(parts, state, starts, mask)
        action = distribution.sample(generator)
        step = Step(ids, parts, mask, state, next_state, *action, distribution.log_prob(action))
        self.storage.values.append(values)
        tickets: Any = self.storage.issue_tickets(len(ids))
        return Decision._make([*download(*action), _NOT_FETCHED, tickets, step])

    def _values(self, inputs: Inputs, ids: Indices) -> NDArray[Any]:
        self.storage.postpone(partial(self._add_values, self.states.tensor), ids, *inputs)
        return self.storage.issue_tickets(len(ids))

    def _add_values(self, states: Tensor, ids: Tensor, *inputs: Tensor) -> None:
        _, values, _ = self.policy.step_on_device(inputs, states.index_select(0, ids), None, None)
        self.storage.values.append(values)

    def take(self) -> Segments[Any]:
        self.storage.redeem_tickets()
        return super().take()
