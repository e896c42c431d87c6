"""One policy, acting on one raw observation of an ordinary env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.config.settings import Config
from vecenv.errors import InputError, suggest
from vecenv.rows import masks
from vecenv.rows.dropping import Dotted, declares
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import difference, mask_size
from vecenv.train.model.policy import Policy, Slot
from vecenv.validation import as_numbers


class RawPolicy:
    def __init__(self, config: Config, policy: Policy) -> None:
        self.policy = policy
        space, actions = policy.features.layout.space, policy.actor.layout
        readings = (path for key in config.drop_keys for path in Dotted(key).readings(space))
        dropped = [path for path in readings if not declares(space, path)]
        self.layout = Layout(space, "observation", config.text_bytes, dropped, config.max_items)
        self.decoders = {slot.name: policy.decoder([slot]) for slot in policy.slots}
        self.decode = policy.decoder([])
        self.features = policy.features.for_layout(self.layout)
        self.obs_codec, self.action_codec = self.layout.codec(), actions.codec()
        self.mask_size = mask_size(actions.space)
        self.mask_codec = masks.mask_codec(actions.space, self.mask_size)
        self.mask_in_obs = masks.mask_in_observation(space, self.mask_size) or (
            masks.KEY in config.drop_keys
        )

    def act(
        self,
        obs: Any,
        state: torch.Tensor | None,
        action_mask: Any,
        generator: torch.Generator | None,
        agent: Any,
    ) -> tuple[Any, torch.Tensor]:
        """Agent.act says what these are."""
        policy, layout = self.policy, self.layout
        slot = self._slot_of(obs, agent)
        if slot and isinstance(slot.observation_space, spaces.Box):
            obs = _padded(
                as_numbers(obs, "observation"), slot.observation_space.shape, layout.shape
            )
        row = np.zeros((1, *layout.shape), layout.dtype)
        self.obs_codec.pack(obs, row, 0)
        if action_mask is None and self.mask_in_obs and isinstance(obs, Mapping):
            action_mask = obs.get(masks.KEY)
        if slot and isinstance(slot.action_space, spaces.Discrete) and self.mask_size:
            choices = (int(slot.action_space.n),)
            given = np.ones(choices, np.bool_) if action_mask is None else action_mask
            action_mask = _padded(as_numbers(given, masks.KEY), choices, (self.mask_size,))
        mask_row = None
        if action_mask is not None:
            mask_row = np.zeros((1, self.mask_size), np.bool_)
            self.mask_codec.pack(action_mask, mask_row, 0)
        initial, first = policy.initial_state(1), np.array([state is None])
        if state is None:
            state = initial
        elif getattr(state, "shape", None) != initial.shape:
            raise InputError("state must be None, or what the last call of act returned")
        inputs = self.features(row, np.ones(1, np.bool_))
        decision = policy.act(inputs, state, first, mask_row, generator)
        actions = policy.actor.layout
        decode = self.decoders[slot.name] if slot else self.decode
        batch = decode(decision.discrete, decision.continuous)
        # Through a row, so that the action has the very types that the engine gives an env.
        packed = np.zeros((1, actions.nbytes), np.uint8)
        self.action_codec.pack(actions.nest(x[0] for x in actions.flatten(batch)), packed, 0)
        action = self.action_codec.build(packed, 0)
        if slot and isinstance(slot.action_space, spaces.Box) and action.ndim:
            action = action[tuple(map(slice, slot.action_space.shape))].copy()
        return action, decision.next_state

    def _slot_of(self, obs: Any, agent: Any) -> Slot | None:
        """Whose observation this is, where agents' spaces differ and that can be told."""
        slots = self.policy.slots
        names = [slot.name for slot in slots]
        if not slots:
            return None
        if agent is not None:
            if str(agent) not in names:
                raise InputError(f"agent {agent!r} is not among {names}.{suggest(agent, names)}")
            return slots[names.index(str(agent))]
        shape = None if self.layout.packed else as_numbers(obs, "observation").shape
        fitting = [slot for slot in slots if shape in (None, slot.observation_space.shape)]
        if not any(difference(s.action_space, fitting[0].action_space, "") for s in fitting):
            return fitting[0] if fitting else None
        if shape not in (None, self.layout.shape) or bounds_differ(fitting):
            raise InputError(
                f"this observation may be that of any of {[slot.name for slot in fitting]}, "
                "whose actions differ: pass agent="
            )
        return None  # the action is then one of the padded space


def _padded(values: NDArray[Any], own: tuple[int, ...], full: tuple[int, ...]) -> NDArray[Any]:
    if values.shape != own or own == full:
        return values
    return np.pad(values, [(0, size - part) for size, part in zip(full, own, strict=True)])


def bounds_differ(slots: list[Slot]) -> bool:
    boxes = [slot.action_space for slot in slots if isinstance(slot.action_space, spaces.Box)]
    if not boxes:
        return False
    common = tuple(map(slice, np.min([box.shape for box in boxes], 0)))
    return len({(box.low[common].tobytes(), box.high[common].tobytes()) for box in boxes}) > 1
