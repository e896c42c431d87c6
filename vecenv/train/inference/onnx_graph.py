"""What an exported file computes: Agent.act, in torch alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.nodes import TextLeaf
from vecenv.train.inference.fed_state import state_sizes
from vecenv.train.inference.onnx_names import unique_names
from vecenv.train.inference.raw_policy import bounds_differ
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.model.decoding import BoxLeaf, DiscreteLeaf
from vecenv.train.model.features import STRUCTURE, Feature, Ids, Vector, Words, item_of, leaf_key
from vecenv.train.model.feed import MOST_FED_REWARD, Feed
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.runtime.transfer import torch_dtype

_EXAMPLE_ROWS = 3


class ExportedPolicy(nn.Module):
    """It reads the features, lets the policy act, and decodes the likeliest action."""

    def __init__(self, policy: Policy, has_masks: bool, with_probabilities: bool) -> None:
        super().__init__()
        self.policy, self.has_masks, self.with_probabilities = policy, has_masks, with_probabilities
        if with_probabilities and not policy.actions.num_discrete:
            raise InputError("only discrete actions have probabilities, and this agent has none")
        features = policy.features
        self.parts: list[Feature] = list(map(item_of, features.for_actor(features.parts)))
        has_own_encoder = policy.description.has_own_encoder
        if any(x.kind == STRUCTURE for x in self.parts) or (
            has_own_encoder and features.layout.varies
        ):
            raise InputError("a Sequence, Graph or OneOf observation cannot be exported")
        self.keys = [leaf_key(part.leaf) for part in self.parts]
        if bounds_differ(policy.slots) and not policy.joint_bounds:
            raise InputError("the agents' actions have different bounds, and a graph has only one")
        self.decoders = policy.decoder([]).leaves
        actions = [".".join(["action", *map(str, x.leaf.path)]) for x in self.decoders]
        self.outputs = [*unique_names(actions, (), "action."), "next_state"]
        self.outputs += ["probabilities"] if with_probabilities else []
        # A mask in the observation, in any dtype, is one input for both purposes.
        sizes = {leaf_key(x.leaf): np.prod(x.leaf.shape) for x in self.parts}
        self.mask_in_obs = has_masks and sizes.get(masks.KEY) == policy.actions.num_logits
        # An observation may itself be called "state", or "action" in the env's own words.
        self.takes_reward = "reward" in policy.description.config.feed
        reserved = ["state", *self.outputs, *(["reward"] if self.takes_reward else [])]
        if has_masks and not self.mask_in_obs:
            reserved.append(masks.KEY)
        self.names = unique_names(self.keys, reserved, "obs.")
        self.core_shape, self.state_sizes = policy.initial_state(1).shape[1:], state_sizes(policy)

    def examples(self) -> dict[str, Tensor]:
        rows, policy = _EXAMPLE_ROWS, self.policy
        inputs = dict(zip(self.names, map(_example, self.parts), strict=True))
        if self.has_masks and not self.mask_in_obs:
            inputs[masks.KEY] = torch.ones(rows, policy.actions.num_logits, dtype=torch.bool)
        if self.takes_reward:
            inputs["reward"] = torch.zeros(rows)
        state = policy.initial_state(rows)
        if policy.feed:
            state = torch.zeros(rows, sum(self.state_sizes))
        elif isinstance(policy.core, OwnCore) or not policy.core.remembers:
            state = torch.zeros(rows, state[0].numel() + 1)
        return inputs | {"state": state}

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """`inputs` are in the order of `examples`."""
        policy, state, mask = self.policy, inputs[-1], None
        # The policy takes an input for each of its features, but reads no privileged one here.
        observed = map(_read, self.parts, inputs)
        read: list[Any] = [None if x else next(observed) for x in policy.features.is_privileged]
        if self.has_masks:
            mask = inputs[self.keys.index(masks.KEY) if self.mask_in_obs else len(self.keys)]
            mask = mask.reshape(mask.shape[0], policy.actions.num_logits).bool()
        if policy.feed:
            reward = inputs[-2] if self.takes_reward else None
            decision, state = self._act_fed(policy.feed, read, state, mask, reward)
        elif isinstance(policy.core, OwnCore):
            # Its initial state need not be zeros, so a last column says that the episode has begun.
            decision = self._act(read, state[:, :-1], state[:, -1] == 0, mask)
            state = torch.cat([decision.next_state, torch.ones_like(state[:, -1:])], 1)
        elif policy.core.remembers:
            decision = self._act(read, state, None, mask)
            state = decision.next_state
        else:  # without memory, the file still has a state: one unused column
            decision = self._act(read, policy.initial_state(1), None, mask)
            state = state * 0
        actions = (_decode(decoder, decision) for decoder in self.decoders)
        return *actions, state, *([decision.probabilities] if self.with_probabilities else [])

    def _act(
        self, inputs: list[Tensor], state: Tensor, first: Tensor | None, mask: Tensor | None
    ) -> Decision:
        return self.policy.act(
            inputs, state, first, mask, None, self.with_probabilities, with_privileged=False
        )

    def _act_fed(
        self,
        feed: Feed,
        read: list[Tensor],
        state: Tensor,
        mask: Tensor | None,
        reward: Tensor | None,
    ) -> tuple[Decision, Tensor]:
        """fed_state.py has the state's columns."""
        policy = self.policy
        core_state, discrete, continuous, begun = state.split(self.state_sizes, 1)
        fed = []
        if "discrete" in feed.names:
            fed.append(discrete.long() + 1)
        if "continuous" in feed.names:
            low, high = torch.tensor(feed.bounds)
            fed.append(continuous.maximum(low).minimum(high))
        if reward is not None:
            fed.append(_read_reward(reward, feed.reward_unit.size)[:, None])
        inputs = [*read, *(torch.where(begun == 0, torch.zeros_like(x), x) for x in fed)]
        after = []
        if policy.core.remembers:
            core_state = core_state.unflatten(1, self.core_shape)
            decision = self._act(inputs, core_state, begun[:, 0] == 0, mask)
            after.append(decision.next_state.flatten(1))
        else:
            decision = self._act(inputs, policy.initial_state(1), None, mask)
        if policy.actions.num_discrete:
            after.append(decision.discrete.float())
        if policy.actions.num_continuous:
            after.append(decision.continuous)
        return decision, torch.cat([*after, torch.ones_like(begun)], 1)


def _example(feature: Feature) -> Tensor:
    """A graph cannot hash a string, so it takes its words' ids, or for an own encoder its bytes."""
    leaf = feature.leaf
    if isinstance(feature, Words):
        return torch.zeros(_EXAMPLE_ROWS, feature.size, dtype=torch.int64)
    if isinstance(leaf, TextLeaf):
        return torch.zeros(_EXAMPLE_ROWS, leaf.nbytes, dtype=torch.uint8)
    return torch.from_numpy(np.zeros((_EXAMPLE_ROWS, *leaf.shape), leaf.dtype))


def _read_reward(reward: Tensor, unit: float) -> Tensor:
    if not unit:
        return reward.sign()
    in_units = (reward.double() / torch.tensor(unit, dtype=torch.float64)).float()
    return in_units.asinh().clamp(-MOST_FED_REWARD, MOST_FED_REWARD)


def _read(feature: Feature, values: Tensor) -> Tensor:
    if isinstance(feature, Vector):
        mean, scales = feature.normalizer.moments[1], feature.normalizer.scales()
        centred = values.reshape(values.shape[0], feature.size).double() - torch.tensor(mean)
        return (centred * torch.tensor(scales)).float().clamp(-_C.NORMALIZE_CLIP, _C.NORMALIZE_CLIP)
    if isinstance(feature, Ids):
        return feature.channels_last(values).long() - torch.tensor(feature.low)
    return values


def _decode(decoder: BoxLeaf | DiscreteLeaf, decision: Decision) -> Tensor:
    leaf, rows = decoder.leaf, decision.continuous.shape[0]
    if isinstance(decoder, BoxLeaf):
        arrays = (decoder.centre, decoder.radius, decoder.low, decoder.high)
        centre, radius, low, high = (torch.tensor(by_slot[0]) for by_slot in arrays)
        values = decision.continuous[:, decoder.columns].reshape(rows, *leaf.shape).double()
        values = (centre + radius * values).maximum(low).minimum(high)
        values = values if leaf.dtype.kind == "f" else values.round()
    else:
        values = decision.discrete[:, decoder.columns].reshape(rows, *leaf.shape)
        values = values + torch.tensor(decoder.low)
    return values.to(torch_dtype(leaf.dtype))  # type: ignore[no-any-return]
