"""One policy, acting on one raw observation of an ordinary env."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.errors import InputError, suggest
from vecenv.rows import masks
from vecenv.rows.dropping import undeclared_paths
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import difference, mask_size
from vecenv.train.inference.fed_state import joined_state, require_state_shape, split_state
from vecenv.train.model.compiled_network import flat_weights, network_for_acting, why_not_compiled
from vecenv.train.model.network import Network
from vecenv.train.model.policy import Decision, Policy, Slot
from vecenv.train.model.segments import Flags, Inputs
from vecenv.validation import as_numbers


class RawPolicy:
    def __init__(self, policy: Policy, team: str | None) -> None:
        self.policy, self.team, config = policy, team, policy.description.config
        # A compiled network runs one pass at a time, so threads that act at once need one each.
        self.idle_networks: dict[int, list[Network]] = {}  # by their number of threads
        if not why_not_compiled(policy):
            flat_weights(policy)  # now, or two threads could each make their own
        self.has_warned = False  # of a missing mask
        space, actions = policy.features.actor_space, policy.actions.layout
        dropped = [*undeclared_paths(config.drop_keys, space), *policy.features.critic_paths]
        dropped = list(dict.fromkeys(dropped))
        self.layout = Layout(space, "observation", config.text_bytes, dropped, config.max_items)
        self.decoders = {slot.name: policy.decoder([slot]) for slot in policy.slots}
        self.decode = policy.decoder([])
        self.features = policy.features.for_layout(self.layout, with_critic_keys=False)
        self.actions_differ = _actions_differ(policy.slots)
        self.obs_codec, self.action_codec = self.layout.codec(), actions.codec()
        self.mask_size = mask_size(actions.space)
        self.mask_codec = masks.mask_codec(actions.space, self.mask_size)
        self.mask_in_obs = masks.mask_in_observation(space, self.mask_size) or (
            masks.KEY in config.drop_keys
        )

    def act(
        self,
        obs: Any,
        state: Any,
        action_mask: Any,
        generator: torch.Generator | None,
        agent: Any,
        reward: Any,
    ) -> tuple[Any, torch.Tensor]:
        """Agent.act says what these are."""
        policy, layout = self.policy, self.layout
        candidates = self._slots_for(obs, agent)
        slot = candidates[0] if candidates and not _actions_differ(candidates) else None
        if slot and isinstance(slot.observation_space, spaces.Box):
            obs = _padded(
                as_numbers(obs, "observation"), slot.observation_space.shape, layout.shape
            )
        row = np.zeros((1, *layout.shape), layout.dtype)
        self.obs_codec.pack(obs, row, 0)
        if action_mask is None and self.mask_in_obs and isinstance(obs, Mapping):
            action_mask = obs.get(masks.KEY)
        if action_mask is None:
            self.warn_if_mask_is_needed("act")
        mask_row = self._mask_row(action_mask, slot, candidates, sampling=generator is not None)
        inputs = self.features(row, np.ones(1, np.bool_))
        first = np.array([state is None])
        if policy.feed:
            state, first, fed = split_state(policy, state, first, reward)
            inputs = [*inputs, *fed]
        decision = self.decide(inputs, state, first, mask_row, generator)
        action = self._action_for_env(decision, slot)
        state = torch.as_tensor(decision.next_state, device=policy.device)
        return action, joined_state(state, decision) if policy.feed else state

    def _action_for_env(self, decision: Decision, slot: Slot | None) -> Any:
        """The decision's one action. Given the agent's `slot`, it has no padding."""
        actions = self.policy.actions.layout
        decode = self.decoders[slot.name] if slot else self.decode
        batch = decode(decision.discrete, decision.continuous)
        # Through a row, so that the action has the very types that the engine gives an env.
        packed = np.zeros((1, actions.nbytes), np.uint8)
        self.action_codec.pack(actions.nest(x[0] for x in actions.flatten(batch)), packed, 0)
        action = self.action_codec.build(packed, 0)
        if slot and isinstance(slot.action_space, spaces.Box) and action.ndim:
            action = action[tuple(map(slice, slot.action_space.shape))].copy()
        return action

    def decide(
        self,
        inputs: Inputs,
        state: Any,
        first: Flags,
        mask: Flags | None,
        generator: torch.Generator | None,
        threads: int = 1,
        with_probabilities: bool = False,
    ) -> Decision:
        """`state` is the core's, as a user may hold it, or None."""
        idle = self.idle_networks.setdefault(threads, [])
        try:
            network = idle.pop()
        except IndexError:
            # An agent's generator is copied and pickled with it, so none of it is drawn ahead.
            network = network_for_acting(self.policy, threads, draws_ahead=False)
        if state is None:
            state = network.initial_state(len(first))
        else:
            state = self._checked_state(state, len(first))
        decision = network.act(inputs, state, first, mask, generator, with_probabilities)
        idle.append(network)
        return decision

    def _checked_state(self, state: Any, rows: int) -> Any:
        """In the form that the network takes."""
        require_state_shape(state, (rows, *self.one_state.shape[1:]))
        if not self.one_state.is_cpu:
            return state
        if not isinstance(state, torch.Tensor) or state.dtype != self.one_state.dtype:
            state = torch.as_tensor(state, dtype=self.one_state.dtype, device="cpu")
        return np.ascontiguousarray(state.numpy(force=True))

    @cached_property
    def one_state(self) -> torch.Tensor:
        return self.policy.initial_state(1)

    def warn_if_mask_is_needed(self, method: str) -> None:
        if self.has_warned or not _learnt_with_masks(self.policy):
            return
        who = f"the team {self.team!r}" if self.team else "this agent"
        warnings.warn(
            f"{who} was trained with action masks, but {method} got none, so it may choose illegal "
            "actions. Pass action_mask=info['action_mask'] or action_mask=env.action_masks(), "
            "or leave the mask in the observation if the env puts it there",
            stacklevel=4,  # the line that called the Agent
        )
        self.has_warned = True

    def _mask_row(
        self, mask: Any, slot: Slot | None, candidates: list[Slot], sampling: bool
    ) -> Flags | None:
        """The mask as a batch of one row. It also forbids the choices that pad a small Discrete."""
        counts = _choice_counts(candidates) if self.mask_size else []
        if slot and counts:
            given = np.ones(counts[0], np.bool_) if mask is None else as_numbers(mask, masks.KEY)
            mask = _padded(given, (counts[0],), (self.mask_size,))
        if mask is None:
            return None
        row = np.zeros((1, self.mask_size), np.bool_)
        self.mask_codec.pack(mask, row, 0)
        if counts and min(counts) < self.mask_size:
            row[0, max(counts) :] = False
            # With every choice forbidden, the policy would pick among all, padding included. So it
            # samples its own choices, as in training, or takes the first, as an ONNX graph does.
            if not row.any():
                row[0, : min(counts) if sampling else 1] = True
        return row

    def _slots_for(self, obs: Any, agent: Any) -> list[Slot]:
        """Whose observation this may be. It is empty if all the agents have the same spaces."""
        slots = self.policy.slots
        names = [slot.name for slot in slots]
        if not slots:
            return []
        if agent is not None:
            if str(agent) not in names:
                raise InputError(f"agent {agent!r} is not among {names}.{suggest(agent, names)}")
            return [slots[names.index(str(agent))]]
        shape = None if self.layout.packed else as_numbers(obs, "observation").shape
        fitting = [slot for slot in slots if shape in (None, slot.observation_space.shape)]
        is_padded = shape not in (None, self.layout.shape)
        if _actions_differ(fitting) and (is_padded or bounds_differ(fitting)):
            raise InputError(
                f"this observation may be that of any of {[slot.name for slot in fitting]}, "
                "whose actions differ: pass agent="
            )
        return fitting  # if their actions differ, the action is one of the padded space


def _actions_differ(slots: Sequence[Slot]) -> bool:
    return any(difference(slot.action_space, slots[0].action_space, "") for slot in slots[1:])


def _choice_counts(slots: Sequence[Slot]) -> list[int]:
    """The size of each slot's actions, if they are Discrete."""
    own = (slot.action_space for slot in slots)
    return [int(space.n) for space in own if isinstance(space, spaces.Discrete)]


def _learnt_with_masks(policy: Policy) -> bool:
    """The engine also makes masks of its own, to pad unequal Discretes. `act` repeats those."""
    is_padded = len(set(_choice_counts(policy.slots))) > 1
    return bool(policy.mask_use.has_masks) and not (is_padded and policy.mask_use.only_padding)


def _padded(values: NDArray[Any], own: tuple[int, ...], full: tuple[int, ...]) -> NDArray[Any]:
    if values.shape != own or own == full:
        return values
    return np.pad(values, [(0, size - part) for size, part in zip(full, own, strict=True)])


def bounds_differ(slots: Sequence[Slot]) -> bool:
    """Whether their Box actions have different bounds in the entries that they all have."""
    boxes = [slot.action_space for slot in slots if isinstance(slot.action_space, spaces.Box)]
    if not boxes:
        return False
    common = tuple(map(slice, np.min([box.shape for box in boxes], 0)))
    return len({(box.low[common].tobytes(), box.high[common].tobytes()) for box in boxes}) > 1
