"""The network's weights and its definition, in torch: an encoder, a core, and two heads.

The critic may have privileged inputs. Their encoding joins its hidden layer, after the core, so
neither an action nor the recurrent state can depend on them.

Recurrent state is passed in and out, so one policy serves any number of rows. The policy clears it
wherever `first` is set.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv.config.formats import RUN_FORMAT
from vecenv.errors import InputError
from vecenv.rows.spaces import Space, difference, select
from vecenv.rows.spec import SpaceSpec
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.model.decoding import ActionDecoder
from vecenv.train.model.description import Description, LeafEncoder
from vecenv.train.model.encoders import (
    OwnEncoder,
    SpaceEncoder,
    linear,
    with_repeats,
    without_repeats,
)
from vecenv.train.model.features import CONSTANT_BELOW, STRUCTURE
from vecenv.train.model.feed import Feed
from vecenv.train.model.heads import ActionHead, Distribution, Randomness, ValueHead
from vecenv.train.model.parts import Parts
from vecenv.train.model.pooling import PoolingEncoder


@dataclass(slots=True)
class Decision:
    """One entry a row in each field. An ActionDecoder turns the first two into the env's action."""

    discrete: Any
    continuous: Any
    log_probs: Any
    values: Any
    next_state: Any
    probabilities: Any = None  # (rows, choices), if they were asked for


class Forward(NamedTuple):
    """One entry a sample in each field."""

    distribution: Distribution
    values: Tensor
    features: Tensor  # the encoder's output
    hidden: Tensor  # what the heads read


class Slot(NamedTuple):
    """One agent's own spaces, before they are padded to fit a row."""

    name: str
    observation_space: Space
    action_space: Space


class Origin(NamedTuple):
    """What a policy must remember of its beginnings, to be rebuilt and to act as it did."""

    seed: int  # that it was built from: a user's module may draw buffers that are not saved
    built_in_format: int = RUN_FORMAT  # the run format when it was first built
    run_format: int = RUN_FORMAT  # and when its run began, which is later after `init_from`


class MaskUse(NamedTuple):
    """Whether a policy has learnt with action masks."""

    has_masks: bool | None = False  # None if an old checkpoint does not say
    # Where agents' Discretes are unequal, the engine gives masks too, to forbid the padding.
    only_padding: bool = True


def slots_of(spec: SpaceSpec) -> list[Slot]:
    return [Slot(name, *own) for name, own in zip(spec.agent_names, spec.unpadded, strict=False)]


class Policy(nn.Module):
    def __init__(
        self,
        description: Description,
        parts: Parts | None = None,
        slots: Sequence[Slot] = (),
        joint_bounds: bool = False,
    ) -> None:
        """`slots` are the agents, if their spaces differ. See ActionDecoder for `joint_bounds`."""
        super().__init__()
        config, width, parts = description.config, description.width, parts or Parts()
        self.description = description
        self.features, self.actions = description.features, description.actions
        self.slots, self.joint_bounds = tuple(slots), joint_bounds
        self.origin, self.mask_use = Origin(config.seed), MaskUse()
        self.revision = 0
        self.flat_weights: NDArray[np.float32] | None = None  # which compiled networks share

        self.encoder: nn.Module
        if description.has_own_encoder:
            module = parts.build_encoder(config, self.features.actor_space)
            self.encoder = OwnEncoder(module, self.features, width)
        else:
            self.encoder = self._built_in_encoder(self.features.for_actor(description.encoders))
        self.feed = Feed(description) if description.fed else None
        if description.core:
            self.core = description.core.build(width, description.layers, config.forget_bias)
        else:
            self.core = OwnCore(parts.build_core(config), width)
        self.hidden = linear(*description.hidden)
        self.actor = ActionHead(self.actions, description.actor)
        self.critic = ValueHead(description.critic)
        self.normalizers = nn.ModuleList(self.features.normalizers)
        if description.has_privileged:
            leaves = self.features.only_for_critic(description.encoders)
            self.privileged_encoder = self._built_in_encoder(leaves)
            # From zero, so that inputs which tell the critic nothing new add no noise to it.
            self.privileged = linear(width, width, gain=0.0)
            self.privileged.register_parameter("bias", None)  # `hidden` has one

    def _built_in_encoder(self, leaves: Sequence[LeafEncoder]) -> nn.Module:
        if any(leaf.kind == STRUCTURE for leaf in leaves):
            roots = [features.layout.root for features in (self.features, *self.features.central)]
            return PoolingEncoder(roots, leaves, self.description.width)
        return SpaceEncoder(leaves, self.description.config.center_images)

    def leaf_encoders(self) -> Iterator[tuple[int, nn.Module]]:
        """The parts of each SpaceEncoder, with the index of the input that each reads."""
        indices = range(len(self.features.parts))
        if isinstance(self.encoder, SpaceEncoder):
            yield from zip(self.features.for_actor(indices), self.encoder.parts, strict=True)
        if self.description.has_privileged and isinstance(self.privileged_encoder, SpaceEncoder):
            parts = self.privileged_encoder.parts
            yield from zip(self.features.only_for_critic(indices), parts, strict=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy's parameters are not views of the original's flat array."""
        return vars(self) | {"flat_weights": None}

    def mark_changed(self) -> None:
        """Call this after changing any weight. A compiled network then packs them again."""
        vars(self)["revision"] += 1  # a module's own setattr is slow

    def set_origin(self, origin: Origin) -> None:
        """A run that began before format 5 goes on magnifying a feature that was constant."""
        self.origin = origin
        for normalizer in self.features.normalizers:
            normalizer.constant_below = CONSTANT_BELOW if origin.run_format >= 5 else 0.0

    def load_weights(self, weights: dict[str, Any]) -> None:
        """`load_state_dict`, for a file's. It raises a ValueError that names a damaged entry."""
        shapes = {name: x.shape for name, x in self.state_dict().items() if torch.is_tensor(x)}
        learnt = {name for name, x in self.named_parameters() if x.requires_grad}
        for name, shape in shapes.items():
            # A user's module may hold any constant, such as -inf in an attention mask.
            if ".module." in name and name not in learnt:
                continue
            if not isinstance(saved := weights.get(name), Tensor):
                raise ValueError(f"{name!r} is missing")
            if saved.shape != shape:
                raise ValueError(f"{name!r} has the shape {[*saved.shape]}, not {[*shape]}")
            if not saved.isfinite().all():
                raise ValueError(f"{name!r} holds a number that is not finite")
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self.mark_changed()

    @property
    def device(self) -> torch.device:
        return self.critic.std.device

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def require_spaces(
        self, spec: SpaceSpec, with_critic_keys: bool = True, name: str = "the checkpoint"
    ) -> None:
        """Refuse an env other than the kind that this was trained on."""
        ours, theirs = self.features.layout.space, spec.observation_space
        if not with_critic_keys and (paths := self.features.critic_paths):
            ours, theirs = self.features.actor_space, select(theirs, "observation", paths)
        differs = difference(ours, theirs, "observation")
        if not differs:
            differs = difference(self.actions.layout.space, spec.action_space, "action")
        if differs:
            raise InputError(f"{name} and the env have different spaces: {differs}")

    def decoder(self, slots: Sequence[Slot]) -> ActionDecoder:
        own = [slot.action_space for slot in slots]
        return ActionDecoder(self.actions.layout, own, self.joint_bounds)

    def initial_state(self, rows: int) -> Tensor:
        return self.core.initial_state(rows)

    def act(
        self,
        inputs: Sequence[Tensor],
        state: Tensor,
        first: Tensor | None,
        action_mask: Tensor | None,
        randomness: Randomness,
        with_probabilities: bool = False,
        with_privileged: bool = True,
    ) -> Decision:
        """One time step for some rows. Without randomness it takes the likeliest actions.

        Training, evaluation, Agent and an exported graph all act by this definition. Without
        `with_privileged`, those inputs are not read, and the values mean nothing.
        """
        x = self._encode(inputs)
        privileged = self._encode_privileged(inputs) if with_privileged else None
        memory, next_state = self.core.step(x, state, first)
        distribution, values, _, _ = self._heads(x, memory, privileged, action_mask)
        action = distribution.sample(randomness)
        decision = Decision(*action, distribution.log_prob(action), values, next_state)
        if with_probabilities:
            decision.probabilities = self.actor.probabilities(distribution)
        return decision

    def forward(
        self,
        inputs: Sequence[Tensor],
        state: Tensor,
        first: Tensor,
        action_mask: Tensor | None,
        first_on_cpu: Tensor | None = None,
    ) -> Forward:
        """Whole segments, as (segments, steps, ...). The results are flat, a sample a row.

        A core's shapes depend on `first`, and with a copy on the CPU it need not wait for a GPU.
        """
        first_on_cpu = first if first_on_cpu is None else first_on_cpu
        inputs, places = [part.flatten(0, 1) for part in inputs], None
        if self.features.all_ids and first.is_cpu:
            inputs, places = without_repeats(inputs)
        x = with_repeats(self._encode(inputs), places)
        memory = self.core(x, state, first, first_on_cpu) if self.core.remembers else x
        if (privileged := self._encode_privileged(inputs)) is not None:
            privileged = with_repeats(privileged, places)
        masks = None if action_mask is None else action_mask.flatten(0, 1)
        return self._heads(x, memory, privileged, masks)

    def _encode(self, inputs: Sequence[Tensor]) -> Tensor:
        x = self.encoder(self.features.for_actor(inputs))
        if self.feed:
            x = x + self.feed(inputs[len(self.features.parts) :])
        return torch.relu(x)

    def _encode_privileged(self, inputs: Sequence[Tensor]) -> Tensor | None:
        if not self.description.has_privileged:
            return None
        return torch.relu(self.privileged_encoder(self.features.only_for_critic(inputs)))

    def _heads(
        self, x: Tensor, memory: Tensor, privileged: Tensor | None, action_mask: Tensor | None
    ) -> Forward:
        # A residual connection: the heads get the encoder's output plus the core's.
        hidden = x + memory if self.core.remembers else x
        sums = self.hidden(hidden)
        actor, critic = torch.relu(sums).chunk(2, 1)
        if privileged is not None:
            critic = torch.relu(sums.chunk(2, 1)[1] + self.privileged(privileged))
        return Forward(self.actor(actor, action_mask), self.critic(critic), x, hidden)
