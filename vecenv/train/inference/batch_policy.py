"""One policy, acting on the raw observations of many rows at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.errors import InputError, ObservationError
from vecenv.machine import usable_cores
from vecenv.rows import masks
from vecenv.rows.arrays import as_rows, part_at
from vecenv.train.inference.fed_state import joined_state, split_state
from vecenv.train.inference.raw_policy import RawPolicy
from vecenv.train.model.reader import Features
from vecenv.train.model.segments import Flags, Floats
from vecenv.train.runtime.isolation import program_threads
from vecenv.validation import as_numbers, describe


@dataclass(frozen=True, eq=False)
class Decisions:
    """What `Agent.act_batch` returns. Each field has the rows first, and all but `state` is NumPy.

    Attributes:
        actions: Nested like the action space, and ready for `envs.step`.
        log_probs: (rows,), of those actions. For a Box it is the density of the number that was
            drawn, before clipping, in units where -1 to 1 spans the bounds.
        values: (rows,), the critic's discounted returns in the env's units. None if the critic
            reads more than it was given, as with `central_critic`.
        probabilities: (rows, choices), of each discrete choice, laid out like an action mask. None
            if no action is discrete.
        state: The recurrent state for the next call. Index it to keep or to reorder rows.
    """

    actions: Any
    log_probs: Floats
    values: Floats | None
    probabilities: Floats | None
    state: torch.Tensor


class _Observed(NamedTuple):
    rows: NDArray[Any]
    features: Features  # which read those rows
    has_critic_keys: bool


class BatchPolicy:
    def __init__(self, raw: RawPolicy) -> None:
        self.raw, self.policy = raw, raw.policy
        self.decode = self.policy.decoder(self.policy.slots)
        action_spaces = (slot.action_space for slot in self.policy.slots)
        self.own_choices = masks.own_choices(action_spaces, raw.mask_size)

    def act(
        self,
        obs: Any,
        state: Any,
        first: Any,
        action_mask: Any,
        generator: torch.Generator | None,
        reward: Any,
    ) -> Decisions:
        """Agent.act_batch says what these are."""
        policy, raw = self.policy, self.raw
        rows, features, has_critic_keys = self._observed(obs)
        count = len(rows)
        if not count:
            raise InputError("act_batch needs at least one row")
        if raw.actions_differ and count % len(policy.slots):
            raise InputError(
                f"the agents {[slot.name for slot in policy.slots]} have different actions, so "
                f"act_batch needs a row for each, env after env, but got {count} rows"
            )
        first = np.zeros(count, np.bool_) if first is None else _flags(first, count)
        if state is None:
            first[:] = True
        if action_mask is None and raw.mask_in_obs:
            nested = obs if isinstance(obs, Mapping) else features.source.unpack(rows)
            action_mask = part_at(nested, (masks.KEY,))
        if action_mask is None:
            raw.warn_if_mask_is_needed("act_batch")
        mask = self._mask(action_mask, count, sampling=generator is not None)

        live = np.ones(count, np.bool_)
        if self._zeros_mean_absent:
            live[:] = rows.reshape(count, -1).any(1)
        inputs = features(rows, live)
        if policy.feed:
            state, first, fed = split_state(policy, state, first, reward)
            inputs = [*inputs, *fed]
        decision = raw.decide(
            inputs, state, first, mask, generator, self.threads, with_probabilities=True
        )
        state = decision.next_state
        state = torch.from_numpy(state) if isinstance(state, np.ndarray) else state
        knows_values = has_critic_keys and not policy.features.central
        return Decisions(
            self.decode(decision.discrete, decision.continuous),
            decision.log_probs,
            decision.values if knows_values else None,
            decision.probabilities if policy.actions.num_discrete else None,
            joined_state(state, decision) if policy.feed else state,
        )

    @cached_property
    def threads(self) -> int:
        return min(program_threads(), usable_cores())

    def _observed(self, obs: Any) -> _Observed:
        features = self.policy.features
        whole = features.layout
        if not whole.packed:
            return _Observed(as_rows(whole, self._without_padding(obs)), features, True)
        is_packed = isinstance(obs, np.ndarray) and obs.dtype == np.uint8 and obs.ndim == 2
        if is_packed:
            has_critic_keys = self._packed_has_critic_keys(obs)
        elif isinstance(obs, np.ndarray) and obs.dtype.kind not in "SUO":
            raise InputError(
                f"obs must be a Batch.obs, or arrays that are nested like {whole.space}, but is "
                f"{describe(obs)}"
            )
        else:
            has_critic_keys = all(part_at(obs, path) is not None for path in features.critic_paths)
        reader = features if has_critic_keys else self._actor_features
        rows = np.ascontiguousarray(obs) if is_packed else as_rows(reader.source, obs)
        return _Observed(rows, reader, has_critic_keys)

    def _packed_has_critic_keys(self, rows: NDArray[np.uint8]) -> bool:
        """Only their width tells what such rows hold."""
        features = self.policy.features
        widths = [features.layout.nbytes]
        if features.critic_paths:
            widths.append(self._actor_features.source.nbytes)
        if widths.count(rows.shape[1]) != 1:
            config = self.policy.description.config
            raise InputError(
                f"cannot tell what rows of {rows.shape[1]} bytes hold. The agent's have "
                f"{widths[0]}, from envs with drop_keys={list(config.drop_keys)}, "
                f"text_bytes={config.text_bytes} and max_items={config.max_items}. Pass "
                "envs.unpack(batch.obs) instead"
            )
        return bool(rows.shape[1] == widths[0])

    @cached_property
    def _actor_features(self) -> Features:
        features = self.policy.features
        return features.for_layout(features.actor_layout(), with_critic_keys=False)

    def _without_padding(self, obs: Any) -> Any:
        """`vecenv.make` pads a team's observations with zeros, to the largest team's size."""
        shape = self.policy.features.layout.shape
        if not (self.raw.team and isinstance(obs, np.ndarray) and obs.ndim == len(shape) + 1):
            return obs
        corner = obs[(slice(None), *map(slice, shape))]
        return corner if np.count_nonzero(corner) == np.count_nonzero(obs) else obs

    @cached_property
    def _zeros_mean_absent(self) -> bool:
        """An absent agent's row is zeros, which need not lie in the space."""
        layout = self.policy.features.layout
        try:
            self.policy.features(np.zeros((1, *layout.shape), layout.dtype), np.ones(1, np.bool_))
        except ObservationError:
            return True
        return False

    def _mask(self, given: Any, count: int, sampling: bool) -> Flags | None:
        """It also forbids the choices that pad a small Discrete."""
        size, mask = self.raw.mask_size, None
        if given is not None and size:
            mask = as_numbers(given, masks.KEY).astype(np.bool_, "C")
            if self.raw.team and mask.ndim == 2 and not mask[:, size:].any():
                mask = np.ascontiguousarray(mask[:, :size])  # without another team's choices
            if mask.shape[:1] != (count,) or mask.size != count * size:
                raise InputError(f"{masks.KEY}: expected shape {(count, size)}, got {mask.shape}")
            mask = mask.reshape(count, size)
        if self.own_choices is None:
            return mask
        own = np.resize(self.own_choices, (count, size))
        mask = own if mask is None else mask & own
        # As in `act`, a row with no legal action samples its own choices, or takes the first.
        fallback = own if sampling else np.arange(size) == 0
        return np.where(mask.any(1, keepdims=True), mask, fallback)


def _flags(given: Any, count: int) -> Flags:
    first = as_numbers(given, "first").astype(np.bool_, "C")
    if first.shape != (count,):
        raise InputError(f"first: expected shape {(count,)}, got {first.shape}")
    return first
