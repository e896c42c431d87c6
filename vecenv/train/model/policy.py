"""The network: an encoder, a recurrent core, and heads for the action and the value.

Recurrent state is passed in and out, so one policy serves any number of rows. The policy clears it
wherever `first` is set.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv.config.formats import RUN_FORMAT
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space, difference
from vecenv.rows.spec import SpaceSpec
from vecenv.train.model.cores.lstm import ResettingLSTM
from vecenv.train.model.cores.own import GRU, OwnCore
from vecenv.train.model.decoding import ActionDecoder
from vecenv.train.model.encoders import (
    OwnEncoder,
    SpaceEncoder,
    linear,
    with_repeats,
    without_repeats,
)
from vecenv.train.model.features import CONSTANT_BELOW, Features, Normalizer, Vector, item_of
from vecenv.train.model.heads import ActionHead, Distribution, ValueHead
from vecenv.train.model.parts import Parts
from vecenv.train.model.pooling import PoolingEncoder
from vecenv.train.ranks.base import Ranks
from vecenv.train.runtime.transfer import download, upload


class Decision(NamedTuple):
    """One entry a row in each field. An ActionDecoder turns the first two into the env's."""

    discrete: NDArray[np.int64]
    continuous: NDArray[np.float32]
    log_probs: NDArray[np.float32]
    values: NDArray[np.float32]
    next_state: Any  # of the type that `initial_state` gives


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


def slots_of(spec: SpaceSpec) -> list[Slot]:
    return [Slot(name, *own) for name, own in zip(spec.agent_names, spec.unpadded, strict=False)]


def _core(config: Config, parts: Parts) -> ResettingLSTM | OwnCore:
    size, layers = config.hidden_size, config.lstm_layers
    if config.core not in ("lstm", "gru"):
        return OwnCore(parts.build_core(config), size)
    if config.core == "gru" and layers:
        return OwnCore(GRU(size, layers), size)
    return ResettingLSTM(size, layers, config.forget_bias)


class Policy(nn.Module):
    def __init__(
        self,
        config: Config,
        observations: Layout,
        actions: Layout,
        parts: Parts | None = None,
        slots: Sequence[Slot] = (),
        joint_bounds: bool = False,
    ) -> None:
        """`slots` are the env's agents, if their spaces differ. ActionDecoder has the last."""
        super().__init__()
        size, parts = config.hidden_size, parts or Parts()
        encoder = parts.build_encoder(config, observations.space)
        self.has_masks: bool | None = False  # whether its env gave any; None if that is unknown
        # Where agents' Discretes are unequal, the engine gives masks too, to forbid the padding.
        self.masks_only_pad = True
        self.slots, self.joint_bounds = tuple(slots), joint_bounds
        self.features = Features.choose(observations, config.encoders, encoder is not None)
        self.encoder: nn.Module
        if encoder is not None:
            self.encoder = OwnEncoder(encoder, self.features, size)
        elif observations.varies:
            self.encoder = PoolingEncoder(self.features, size)
        else:
            self.encoder = SpaceEncoder(self.features, size, config.center_images)
        self.core = _core(config, parts)
        self.hidden = linear(size, 2 * size)  # a layer for the actor beside one for the critic
        self.actor = ActionHead(actions, size)
        self.critic = ValueHead(size)
        vectors = (part for part in map(item_of, self.features.parts) if isinstance(part, Vector))
        self.normalizers = nn.ModuleList(vector.normalizer for vector in vectors)
        self.origin = Origin(config.seed)

    def set_origin(self, origin: Origin) -> None:
        """A run that began before format 5 goes on magnifying a feature that was constant."""
        self.origin = origin
        for normalizer in self.normalizers:
            assert isinstance(normalizer, Normalizer)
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

    @property
    def device(self) -> torch.device:
        return self.critic.std.device

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def follow_images(self, inputs: Sequence[Any], live: NDArray[np.bool_], ranks: Ranks) -> None:
        if isinstance(self.encoder, SpaceEncoder):
            self.encoder.follow(inputs, live, ranks)

    def scale_rare_ids(self, inputs: Sequence[Any], live: NDArray[np.bool_], ranks: Ranks) -> None:
        if isinstance(self.encoder, SpaceEncoder):
            self.encoder.scale_rare_ids(inputs, live, ranks)

    def require_spaces(self, spec: SpaceSpec) -> None:
        """Refuse an env other than the kind that this was trained on."""
        differs = difference(self.features.layout.space, spec.observation_space, "observation")
        if differs := differs or difference(self.actor.layout.space, spec.action_space, "action"):
            raise InputError(f"the checkpoint and the env have different spaces: {differs}")

    def decoder(self, slots: Sequence[Slot]) -> ActionDecoder:
        own = [slot.action_space for slot in slots]
        return ActionDecoder(self.actor.layout, own, self.joint_bounds)

    def initial_state(self, rows: int) -> Tensor:
        return self.core.initial_state(rows)

    def act(
        self,
        inputs: Sequence[NDArray[Any]],
        state: Tensor,
        first: NDArray[np.bool_] | None,
        action_mask: NDArray[np.bool_] | None,
        generator: torch.Generator | None,
    ) -> Decision:
        """Choose some rows' actions, for training, evaluation and Agent alike.

        Call it without gradients. Without a generator it takes the likeliest actions.
        """
        distribution, values, next_state = self.step(inputs, state, first, action_mask)
        action = distribution.sample(generator)
        results = (*action, distribution.log_prob(action), values)
        return Decision._make([*download(*results), next_state])

    def step(
        self,
        inputs: Sequence[NDArray[Any]],
        state: Tensor,
        first: NDArray[np.bool_] | None = None,
        action_mask: NDArray[np.bool_] | None = None,
    ) -> tuple[Distribution, Tensor, Tensor]:
        """One time step for some rows: their action distributions, values and next state."""
        first = first if first is not None and first.any() else None
        starts, mask, *parts = upload(self.device, first, action_mask, *inputs)
        return self.step_on_device(parts, state, starts, mask)

    def step_on_device(
        self,
        inputs: Sequence[Tensor],
        state: Tensor,
        first: Tensor | None,
        action_mask: Tensor | None,
    ) -> tuple[Distribution, Tensor, Tensor]:
        x = self.encoder(inputs)
        memory, state = self.core.step(x, state, first)
        return *self._heads(x, memory, action_mask)[:2], state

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
        x = with_repeats(self.encoder(inputs), places)
        memory = self.core(x, state, first, first_on_cpu) if self.core.remembers else x
        return self._heads(x, memory, None if action_mask is None else action_mask.flatten(0, 1))

    def _heads(self, x: Tensor, memory: Tensor, action_mask: Tensor | None) -> Forward:
        hidden, actor, critic = self.hidden_layer(x, memory)
        return Forward(self.actor(actor, action_mask), self.critic(critic), x, hidden)

    def hidden_layer(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its input, and its outputs for the actor and for the critic."""
        # Residual connection: the heads get the encoder's output plus the core's.
        hidden = x + memory if self.core.remembers else x
        actor, critic = torch.relu(self.hidden(hidden)).chunk(2, 1)
        return hidden, actor, critic
