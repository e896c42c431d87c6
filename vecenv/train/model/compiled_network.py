"""The Network that runs in C, on a CPU. csrc/train/network/ computes what policy.py defines."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecenv import _C
from vecenv.machine import usable_memory
from vecenv.train.model.cores.lru import spectrum
from vecenv.train.model.description import Description, FedInput, LeafEncoder, Table, image_axes
from vecenv.train.model.encoders import ImageEncoder, pixel_scale
from vecenv.train.model.features import Ids, Vector, Words, needs_cast
from vecenv.train.model.heads import LOG_STD_BOUNDS, Noise, Randomness
from vecenv.train.model.network import (
    ADAM_BETAS,
    ADAM_EPSILON,
    Loss,
    LossNotFiniteError,
    Network,
)
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Floats, Inputs, Minibatches, Samples, Segments
from vecenv.train.model.torch_network import EvalModeNetwork
from vecenv.train.ranks.base import Ranks

# Eight floats: the weight, its two packed copies, Adam's two averages, the gradient and two shards
# of it. Saving a checkpoint takes three more.
_BYTES_PER_PARAMETER = 4 * (8 + 3)
_NOISE_AHEAD = 4096  # a call of torch costs as much as drawing a thousand numbers


def why_not_compiled(policy: Policy) -> str | None:
    """None if this policy runs in C."""
    if (dtype := policy.hidden.weight.dtype) != torch.float32:
        return f"the weights are {dtype}"
    return why_never_compiled(policy.description, policy.device)


def why_never_compiled(description: Description, device: torch.device) -> str | None:
    """The reasons that are known before the policy is built."""
    config = description.config
    if not config.compiled:
        return "--no-compiled was given"
    if config.extra_loss:
        return "there is an extra loss"
    if device.type != "cpu":
        return f"the device is {device.type}"
    if description.has_own_encoder:
        return "the encoder is your own"
    if description.features.varies:
        return "the observations vary in size"
    if not description.core:
        return "the core is your own"
    if description.num_weights * _BYTES_PER_PARAMETER > usable_memory():
        return "its extra copies of the weights would not fit in memory"
    return None


def network_for_acting(policy: Policy, threads: int = 1, draws_ahead: bool = True) -> Network:
    """It is compiled where training would be, and only then uses `threads`."""
    if why_not_compiled(policy):
        return EvalModeNetwork(policy)
    return CompiledNetwork(policy, threads, threads, draws_ahead=draws_ahead)


class CompiledNetwork(Network):
    """The policy's parameters become views of one flat array, so they stay the only weights.

    The C keeps copies of them, packed in the order in which it reads them. Several networks may
    share a policy, but each may be used by only one thread at a time.
    """

    def __init__(
        self,
        policy: Policy,
        threads: int = 1,
        act_threads: int = 1,
        instruction_set: str | None = None,
        draws_ahead: bool = True,
    ) -> None:
        """Without `draws_ahead`, acting takes from a generator only the numbers that it uses."""
        super().__init__(policy, threads)
        description, actions = policy.description, policy.actions
        assert description.core
        self.act_threads = act_threads
        self.instruction_set = instruction_set or _C.instruction_sets()[0]
        # These take no memory until learning starts.
        self.flat_gradient, self.adam_mean, self.adam_square = (_flat(policy) for _ in range(3))
        # By the index of the input: the centred images, and C's copies of their means.
        self.means = {
            index: (part, np.empty(part.axes, np.float32))
            for index, part in policy.leaf_encoders()
            if isinstance(part, ImageEncoder) and part.centred
        }
        # The inputs that C reads only after they are turned into float32.
        self.cast = [k for k, part in enumerate(policy.features.parts) if needs_cast(part)]
        leaves = (
            _for_c(
                encoder,
                self.means[k][1] if k in self.means else None,
                policy.features.is_privileged[k],
            )
            for k, encoder in enumerate(description.encoders)
        )
        self.kernel = _C.Network(
            (*leaves, *map(_fed_for_c, description.fed)),
            description.width,
            description.core.name,
            description.layers,
            spectrum(description.width).numpy() if description.core.name == "lru" else None,
            actions.choices,
            actions.num_continuous,
            flat_weights(policy),
            self.flat_gradient,
            self.adam_mean,
            self.adam_square,
            self.instruction_set,
            self.threads,
        )
        self.packed_revision = -1
        # Uniform numbers are the same however many are drawn at once, unless normal ones intervene.
        ahead = _NOISE_AHEAD if draws_ahead and not actions.num_continuous else 0
        self.uniform = _TorchNumbers(actions.num_discrete, Tensor.uniform_, ahead)
        self.normal = _TorchNumbers(actions.num_continuous, Tensor.normal_)

    def pack_if_stale(self) -> None:
        if self.packed_revision != (revision := self.policy.revision):
            for encoder, mean in self.means.values():
                mean[:] = encoder.mean_like_images().numpy()
            critic = self.policy.critic
            self.kernel.load(critic.mean.item(), critic.std.item(), False)  # pack every layer
            self.packed_revision = revision  # only now, in case Ctrl-C comes in between

    def act(
        self,
        inputs: Inputs,
        state: Floats,
        first: Flags,
        action_mask: Flags | None,
        randomness: Randomness,
        with_probabilities: bool = False,
    ) -> Decision:
        """From a generator it draws the same numbers as torch, and so the same actions."""
        self.pack_if_stale()
        uniform: Floats | None
        normal: Floats | None
        if isinstance(randomness, Noise):
            uniform, normal = randomness
        else:
            normal = self.normal.draw(len(state), randomness)
            uniform = self.uniform.draw(len(state), randomness)
        observed = (self._readable(inputs), state, first, action_mask)
        return Decision(
            *self.kernel.act(*observed, uniform, normal, self.act_threads, with_probabilities)
        )

    def start_learning(self, loss: Loss, ranks: Ranks) -> None:
        """Adam is in C too. A torch optimiser would import as much again as torch itself."""
        super().start_learning(loss, ranks)
        for array in (self.flat_gradient, self.adam_mean, self.adam_square):
            array.fill(0)
        self.log_std = self.policy.actor.log_std.data.numpy()
        self.norm, self.learning_rate, self.adam_steps = 0.0, 0.0, 0

    def rescale_values(self, mean: float, variance: float, min_std: float) -> float:
        self.pack_if_stale()
        std = super().rescale_values(mean, variance, min_std)
        self.kernel.load(self.value_scale.mean.item(), std, True)  # pack only the critic's
        self.packed_revision = self.policy.revision
        return std

    def take_steps(
        self,
        samples: Samples,
        minibatches: Minibatches,
        shares: Sequence[float],
        learning_rate: float,
        max_norm: float,
    ) -> dict[str, float]:
        """A lone rank sums no gradients between its steps, so it takes them all in one call."""
        if self.ranks.count > 1:
            return super().take_steps(samples, minibatches, shares, learning_rate, max_norm)
        self.pack_if_stale()
        arrays, adam = self._arrays_of(samples, minibatches), self._adam(learning_rate, max_norm)
        try:
            terms, norm = self.kernel.take_steps(
                arrays, minibatches.members, self.loss.coefficients, adam
            )
        finally:  # the weights have changed even if it stops early, and are then never saved
            self._note_steps(len(shares), learning_rate)
        if not math.isfinite(norm):
            raise LossNotFiniteError
        return dict(zip(self.loss.terms, terms, strict=True))

    def load_minibatches(self, samples: Samples, minibatches: Minibatches) -> list[Any]:
        arrays = self._arrays_of(samples, minibatches)
        return [(arrays, members) for members in minibatches.members]

    def gradient(self, minibatch: Any) -> dict[str, float]:
        self.pack_if_stale()
        if minibatch is None:
            return {}  # the last gradient stays, but `step` gives it a share of 0
        arrays, members = minibatch
        terms, self.norm = self.kernel.gradient(arrays, members, self.loss.coefficients)
        return dict(zip(self.loss.terms, terms, strict=True))

    def step(self, share: float, learning_rate: float, max_norm: float) -> float:
        if self.ranks.count > 1:
            self.ranks.sum(torch.from_numpy(self.flat_gradient), share)
            self.norm = self.kernel.gradient_norm()
        if math.isfinite(self.norm):
            self.kernel.step(self._adam(learning_rate, max_norm), self.norm)
            self._note_steps(1, learning_rate)
        return self.norm

    def _adam(self, learning_rate: float, max_norm: float) -> Any:
        return learning_rate, max_norm, ADAM_BETAS, ADAM_EPSILON, self.adam_steps

    def _note_steps(self, count: int, learning_rate: float) -> None:
        self.learning_rate, self.adam_steps = learning_rate, self.adam_steps + count
        self.policy.mark_changed()
        self.packed_revision = self.policy.revision  # a step packs what it changes

    def end_update(self, segments: Segments[Any]) -> None:
        """Without a mean image, nothing needs packing again: C reads `log_std` where it is."""
        if self.means:
            super().end_update(segments)
        elif self.policy.actions.num_continuous:
            self.log_std.clip(*LOG_STD_BOUNDS, out=self.log_std)

    def optimizer_state(self) -> dict[str, Any]:
        state = {}
        if self.adam_steps:  # torch's Adam has no state before its first step
            for index, moments in enumerate(self._moments()):
                step = torch.tensor(self.adam_steps, dtype=torch.float32)
                state[index] = {"step": step, **moments}
        group = {
            "lr": self.learning_rate,
            "betas": ADAM_BETAS,
            "eps": ADAM_EPSILON,
            "weight_decay": 0,
            "amsgrad": False,
            "fused": True,
            "params": list(range(len(self.parameters))),
        }
        return {"state": state, "param_groups": [group]}

    def load_optimizer_state(self, saved: dict[str, Any]) -> None:
        moments = self._moments()
        for index, state in saved["state"].items():
            self.adam_steps = int(state["step"])
            for name, view in moments[index].items():
                view.copy_(state[name])

    def _moments(self) -> list[dict[str, Tensor]]:
        """Adam's two averages, in the order of the policy's parameters."""
        means, squares = (by_name(self.policy, x) for x in (self.adam_mean, self.adam_square))
        names = (name for name, _ in self.policy.named_parameters())
        return [{"exp_avg": means[name], "exp_avg_sq": squares[name]} for name in names]

    def _readable(self, inputs: Inputs) -> tuple[NDArray[Any], ...]:
        if not self.cast:
            return tuple(inputs)
        return tuple(x.astype(np.float32) if k in self.cast else x for k, x in enumerate(inputs))

    def _arrays_of(self, samples: Samples, minibatches: Minibatches) -> Any:
        s = samples.segments
        steps = 1 if minibatches.by_sample else s.live.shape[1]  # in each member of a minibatch
        observed = (self._readable(s.inputs), s.state, s.first, s.live, s.action_mask)
        acted = (s.discrete, s.continuous, s.log_probs)
        return steps, *observed, *acted, samples.advantages, samples.returns


def _flat(policy: Policy) -> Floats:
    """An uninitialised float for each weight. Torch allocates it, aligned to a cache line."""
    return torch.empty(policy.description.num_weights, dtype=torch.float32, device="cpu").numpy()


def flat_weights(policy: Policy) -> Floats:
    """The array of which the policy's parameters are views. The first call makes them so."""
    if policy.flat_weights is None:
        flat = _flat(policy)
        for name, view in by_name(policy, flat).items():
            parameter = policy.get_parameter(name)
            parameter.data = view.copy_(parameter.data)
        policy.flat_weights = flat
    return policy.flat_weights


def by_name(policy: Policy, flat: Floats) -> dict[str, Tensor]:
    """Each parameter's share of a flat array."""
    views, start = {}, 0
    for name, shape in policy.description.parameter_shapes().items():
        end = start + math.prod(shape)
        views[name], start = torch.from_numpy(flat[start:end]).view(shape), end
    return views


def _for_c(encoder: LeafEncoder, mean: Floats | None, is_privileged: bool) -> "_C._Part":
    feature, layers = encoder.feature, encoder.convolutions
    counts = tuple(encoder.table.counts.tolist()) if encoder.table else ()
    if isinstance(feature, Vector | Ids | Words):
        entries, item_bytes = feature.size, np.dtype(feature.dtype).itemsize
    else:
        entries = math.prod(feature.leaf.shape)
        item_bytes = 1 if feature.leaf.dtype == np.uint8 else 4
    if encoder.kind not in ("image", "board"):
        return encoder.kind, entries, item_bytes, counts, (), is_privileged
    border = layers[0].padding if layers else 0
    sizes = tuple((layer.outputs, layer.kernel, layer.stride) for layer in layers)
    image = (image_axes(feature), border, pixel_scale(feature), mean, sizes)
    return "image", entries, item_bytes, counts, image, is_privileged


def _fed_for_c(fed: FedInput) -> "_C._Part":
    counts = tuple(fed.layer.counts.tolist()) if isinstance(fed.layer, Table) else ()
    kind = "category" if counts else "vector"
    return kind, fed.size, np.dtype(fed.dtype).itemsize, counts, (), False


class _TorchNumbers:
    """A stream of torch's random numbers, drawn at least `ahead` at a time."""

    def __init__(self, columns: int, fill: Callable[..., Tensor], ahead: int = 0) -> None:
        self.columns, self.fill, self.ahead = columns, fill, ahead
        self.generator: torch.Generator | None = None
        self.left = np.empty((0, columns), np.float32)

    def draw(self, rows: int, generator: torch.Generator | None) -> Floats | None:
        if generator is None or not self.columns:
            return None
        if not self.ahead:
            noise = np.empty((rows, self.columns), np.float32)
            self.fill(torch.from_numpy(noise), generator=generator)
            return noise
        left = self.left if generator is self.generator else self.left[:0]
        if len(left) < rows:
            kept = left
            left = np.empty((max(rows, self.ahead // self.columns), self.columns), np.float32)
            left[: len(kept)] = kept
            self.fill(torch.from_numpy(left[len(kept) :]), generator=generator)
        self.generator, self.left = generator, left[rows:]
        return left[:rows]
