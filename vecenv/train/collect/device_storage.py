"""A Storage whose large fields, and all that the network gave, are on the device.

The host keeps the books: which row is where, and the flags and rewards that the envs gave it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from vecenv.config.settings import Config
from vecenv.rows.batch import Batch
from vecenv.train.collect.actor import Indices, Turn
from vecenv.train.collect.storage import Segments, Storage
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.runtime.transfer import download, dtype_on, torch_dtype, upload

# Torch cannot copy the wide unsigned types by index.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Step(NamedTuple):
    """What choosing some rows' actions has left on the device."""

    ids: Tensor
    inputs: list[Tensor]
    action_mask: Tensor | None
    state: Tensor
    next_state: Tensor
    discrete: Tensor
    continuous: Tensor
    log_probs: Tensor


class DeviceStorage(Storage):
    """Values stay on the device until a batch is complete. The host has a ticket for each.

    A ticket is a number from 1, and a collector handles it as it would the value. 0 stands for 0.
    """

    def __init__(self, policy: Policy, config: Config, rows: int, batch: int) -> None:
        self.device = policy.device
        super().__init__(policy, config, rows, batch)
        data = self.data
        self.tickets = np.full((2, *data.values.shape), -1)  # for `values`, and `next_values`
        self.outcome_fields = (data.rewards, data.dones, self.tickets[1])
        self.action_fields = (data.first, data.live, data.version, self.tickets[0])
        self.values: list[Tensor] = []  # in the order of their tickets
        self.issued = 0
        self.postponed: list[tuple[Callable[..., None], Sequence[Any]]] = []

    def _zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        stored = torch_dtype(dtype_on(self.device, np.dtype(dtype)))
        return torch.zeros(shape, dtype=stored, device=self.device)

    def postpone(self, function: Callable[..., None], *arrays: Any) -> None:
        """Call `function` with these arrays on the device, once the next upload has taken them."""
        self.postponed.append((function, arrays))

    def upload(self, *arrays: Any) -> list[Any]:
        postponed, self.postponed = self.postponed, []
        tensors = upload(self.device, *(x for _, own in postponed for x in own), *arrays)
        for function, own in postponed:
            function(*tensors[: len(own)])
            del tensors[: len(own)]
        return tensors

    def issue_tickets(self, count: int) -> Indices:
        """For the next `count` to be added to `values`."""
        self.issued += count
        return np.arange(self.issued - count, self.issued) + 1

    def redeem_tickets(self) -> None:
        """Fetch the values. No ticket that is not yet stored is good after this."""
        self.upload()
        (values,) = download(torch.cat([self._zeros((1,), np.float32), *self.values]))
        fields = (self.data.values, self.data.next_values)
        for field, tickets in zip(fields, self.tickets, strict=True):
            np.copyto(field, values[tickets], where=tickets >= 0)
        self.tickets[:], self.values, self.issued = -1, [], 0

    def add_actions(
        self, batch: Batch | Turn, inputs: Sequence[NDArray[Any]], state: Any, decision: Decision
    ) -> None:
        ids = batch.ids
        filled = self.filled[ids]
        places, opening = self.starts[ids] + filled, np.flatnonzero(filled == 0)
        write = partial(self._write, decision.next_state)
        self.postpone(write, places, opening, places[opening] // self.length)
        values = (batch.first, batch.mask, self.versions[: len(ids)], decision.values)
        self._append(ids, self.action_fields, values)

    def _write(self, step: Step, places: Tensor, opening: Tensor, segments: Tensor) -> None:
        data = self.data
        if len(opening) and data.state.numel():
            data.state.index_copy_(0, segments, step.state.index_select(0, opening))
        fields = (*data.inputs, data.action_mask, data.discrete, data.continuous, data.log_probs)
        values = (*step.inputs, step.action_mask, step.discrete, step.continuous, step.log_probs)
        for field, value in zip(fields, values, strict=True):
            if value is not None and value.numel():
                signed = _SIGNED.get(value.dtype, value.dtype)
                field.flatten(0, 1).view(signed).index_copy_(0, places, value.view(signed))

    def _select(self, segments: Indices) -> Segments[Any]:
        (index,) = self.upload(segments)
        return self.data.map(
            lambda x: x.index_select(0, index) if isinstance(x, Tensor) else x.take(segments, 0)
        )
