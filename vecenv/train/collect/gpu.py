"""Collecting on a GPU. The recurrent state and the storage's large fields stay on the device.

A step sends one buffer there, and brings back one with the actions and their values. The host keeps
the bookkeeping: which row is where, and the flags and rewards that the envs gave it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.actor import Actor, Turn
from vecenv.train.collect.storage import Storage
from vecenv.train.model.network import Network
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Indices, Segments
from vecenv.train.runtime.transfer import download, dtype_on, torch_dtype, upload

# Torch cannot copy the wide unsigned types by index.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(slots=True, kw_only=True)
class _DeviceDecision(Decision):
    """Its actions and values are on the host. These are the tensors that it left on the device."""

    ids: Tensor
    state: Tensor
    action_mask: Tensor | None
    for_network: tuple[Tensor, ...]  # in the order of `Storage.network_fields`


class DeviceStorage(Storage):
    """A step is written at the next upload, which also carries the indices to write it at."""

    def __init__(self, policy: Policy, rows: int, batch: int, length: int) -> None:
        self.device = policy.device
        super().__init__(policy, rows, batch, length)
        self.unwritten: _DeviceDecision | None = None
        self.places: tuple[Indices, ...] = ()  # `_write`'s arguments for that step

    def _zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        stored = torch_dtype(dtype_on(self.device, np.dtype(dtype)))
        return torch.zeros(shape, dtype=stored, device=self.device)

    def add_actions(self, ids: Indices, turn: Turn, decision: Decision) -> None:
        assert isinstance(decision, _DeviceDecision) and not self.unwritten
        filled = self.filled[ids]
        places, opening = self.starts[ids] + filled, np.flatnonzero(filled == 0)
        self.unwritten, self.places = decision, (places, opening, places[opening] // self.length)
        on_host = (turn.first, turn.live, self.versions[: len(ids)], decision.values)
        self._append(ids, self.host_fields, on_host)

    def upload(self, *arrays: Any) -> list[Any]:
        tensors = upload(self.device, *arrays, *self.places)
        if self.unwritten:
            self._write(self.unwritten, *tensors[len(arrays) :])
            self.unwritten, self.places = None, ()
        return tensors[: len(arrays)]

    def _write(
        self, step: _DeviceDecision, places: Tensor, opening: Tensor, segments: Tensor
    ) -> None:
        """`opening` are the step's rows that begin a segment, and `segments` those segments."""
        if len(opening) and self.data.state.numel():
            self.data.state.index_copy_(0, segments, step.state.index_select(0, opening))
        fields = (*self.network_fields, self.data.action_mask)
        for field, value in zip(fields, (*step.for_network, step.action_mask), strict=True):
            if value is not None and value.numel():
                signed = _SIGNED.get(value.dtype, value.dtype)
                field.flatten(0, 1).view(signed).index_copy_(0, places, value.view(signed))

    def _select(self, segments: Indices) -> Segments[Any]:
        (index,) = self.upload(segments)
        return self.data.map(
            lambda x: x.index_select(0, index) if isinstance(x, Tensor) else x.take(segments, 0)
        )


class DeviceActor(Actor):
    def __init__(
        self, network: Network, spec: SpaceSpec, generator: torch.Generator, storage: DeviceStorage
    ) -> None:
        super().__init__(network, spec, len(storage.filled), generator)
        self.upload = storage.upload

    def _state_of(self, ids: Indices) -> None:
        """`decide` looks it up on the device."""

    def decide(self, *turns: Turn | None) -> list[Any]:
        """All the turns share one copy to the device, and one back."""
        arrays: list[Any] = []
        for turn in filter(None, turns):
            first = turn.first if turn.first.any() else None
            arrays += [turn.ids, first, turn.action_mask, *turn.inputs]
        uploaded = iter(self.upload(*arrays) if arrays else ())
        decisions = [self._decide(turn, uploaded) if turn else None for turn in turns]

        made = list(filter(None, decisions))
        tensors = []
        for decision in made:
            tensors += [decision.discrete, decision.continuous, decision.values]
        fetched = iter(download(*tensors))
        for decision in made:
            decision.discrete, decision.continuous, decision.values = islice(fetched, 3)
        return decisions

    def _decide(self, turn: Turn, uploaded: Iterator[Any]) -> _DeviceDecision:
        ids, first, mask, *inputs = islice(uploaded, 3 + len(turn.inputs))
        state = self.states.index_select(0, ids)
        x = self.network.policy.act(inputs, state, first, mask, turn.randomness)
        drawn = (x.discrete, x.continuous, x.log_probs)
        return _DeviceDecision(
            *drawn,
            x.values,
            x.next_state,
            ids=ids,
            state=state,
            action_mask=mask,
            for_network=(*drawn, *inputs),
        )

    def _advance(self, ids: Indices, decision: Decision) -> None:
        assert isinstance(decision, _DeviceDecision)
        if self.states.numel():
            self.states = self.states.index_copy(0, decision.ids, decision.next_state)
