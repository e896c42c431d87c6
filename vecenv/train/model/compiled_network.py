"""The Network that runs in C, on a CPU. csrc/train/network/ computes what policy.py defines."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv import _C
from vecenv.machine import usable_memory
from vecenv.train.model.description import LeafEncoder
from vecenv.train.model.features import Ids, Vector, Words, leaf_key
from vecenv.train.model.network import ADAM_BETAS, ADAM_EPSILON, LOSS_TERMS, Loss, Network
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Floats, Indices, Inputs, Samples
from vecenv.train.model.torch_network import EvalModeNetwork
from vecenv.train.ranks.base import Ranks

# The weight, its two copies, Adam's two averages, the gradient and two shards of it; then a save.
_BYTES_PER_PARAMETER = 4 * (8 + 3)
_NOISE_AHEAD = 4096  # a call of torch costs as much as drawing a thousand numbers
_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def why_not_compiled(policy: Policy) -> str | None:
    """None if this policy runs in C."""
    description, config = policy.description, policy.description.config
    if not config.compiled:
        return "--no-compiled was given"
    if config.extra_loss:
        return "there is an extra loss"
    if policy.device.type != "cpu":
        return f"the device is {policy.device.type}"
    if description.has_own_encoder:
        return "the encoder is your own"
    if policy.features.layout.varies:
        return "the observations vary in size"
    if not (description.core and description.core.is_compiled):
        return "the core is not the LSTM"
    for encoder in description.encoders:
        if encoder.kind == "image":
            return f"{leaf_key(encoder.feature.leaf)} is an image"
    if (dtype := policy.hidden.weight.dtype) != torch.float32:
        return f"the weights are {dtype}"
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
        super().__init__(policy)
        description, actions = policy.description, policy.actions
        self.act_threads = act_threads
        self.instruction_set = instruction_set or _C.instruction_sets()[0]
        # These take no memory until learning starts.
        self.flat_gradient, self.adam_mean, self.adam_square = (_flat(policy) for _ in range(3))
        self.kernel = _C.Network(
            tuple(map(_for_c, description.encoders)),
            description.width,
            description.layers,
            actions.choices,
            actions.num_continuous,
            flat_weights(policy),
            self.flat_gradient,
            self.adam_mean,
            self.adam_square,
            self.instruction_set,
            threads,
        )
        self.packed_revision = -1
        # Uniform numbers are the same however many are drawn at once, unless normal ones intervene.
        ahead = _NOISE_AHEAD if draws_ahead and not actions.num_continuous else 0
        self.uniform = _Noise(actions.num_discrete, Tensor.uniform_, ahead)
        self.normal = _Noise(actions.num_continuous, Tensor.normal_)

    def _pack_if_stale(self) -> None:
        if self.packed_revision != (revision := self.policy.revision):
            critic = self.policy.critic
            self.kernel.load(critic.mean.item(), critic.std.item())
            self.packed_revision = revision  # only now, in case Ctrl-C comes in between

    def act(
        self,
        inputs: Inputs,
        state: Floats,
        first: Flags,
        action_mask: Flags | None,
        generator: torch.Generator | None,
    ) -> Decision:
        """It draws the same numbers as torch, in the same order, and so the same actions."""
        self._pack_if_stale()
        normal = self.normal.draw(len(state), generator)
        uniform = self.uniform.draw(len(state), generator)
        observed = (tuple(inputs), state, first, action_mask)
        return Decision(*self.kernel.act(*observed, uniform, normal, self.act_threads))

    def start_learning(self, loss: Loss, ranks: Ranks) -> None:
        """Adam is in C too. A torch optimiser would import as much again as torch itself."""
        super().start_learning(loss, ranks)
        for array in (self.flat_gradient, self.adam_mean, self.adam_square):
            array.fill(0)
        self.norm, self.learning_rate, self.adam_steps = 0.0, 0.0, 0

    def load_minibatches(self, samples: Samples, minibatches: Indices) -> list[Any]:
        s = samples.segments
        observed = (tuple(s.inputs), s.state, s.first, s.live, s.action_mask)
        acted = (s.discrete, s.continuous, s.log_probs, samples.advantages, samples.returns)
        return [(observed + acted, chosen) for chosen in minibatches]

    def gradient(self, minibatch: Any) -> dict[str, float]:
        arrays, chosen = minibatch
        self._pack_if_stale()
        if not len(chosen):
            return {}  # the last gradient stays, but `step` gives it a share of 0
        arguments: Any = (*arrays, chosen, *self.loss.coefficients)
        terms, self.norm = self.kernel.gradient(*arguments)
        return dict(zip(LOSS_TERMS, terms, strict=True))

    def step(self, share: float, learning_rate: float, max_norm: float) -> float:
        if self.ranks.count > 1:
            self.ranks.sum(torch.from_numpy(self.flat_gradient), share)
            self.norm = self.kernel.gradient_norm()
        if math.isfinite(self.norm):
            scale = min(1.0, max_norm / (self.norm + _CLIP_EPSILON))
            self.learning_rate, self.adam_steps = learning_rate, self.adam_steps + 1
            self.kernel.step(scale, learning_rate, self.adam_steps, ADAM_BETAS, ADAM_EPSILON)
            self.policy.mark_changed()
            self.packed_revision = self.policy.revision  # the step has packed what it changed
        return self.norm

    def optimizer_state(self) -> dict[str, Any]:
        state = {
            index: {"step": torch.tensor(self.adam_steps, dtype=torch.float32), **moments}
            for index, moments in enumerate(self._moments() if self.adam_steps else ())
        }
        group = {"lr": self.learning_rate, "betas": ADAM_BETAS, "eps": ADAM_EPSILON}
        group |= {"weight_decay": 0, "amsgrad": False, "fused": True}
        group["params"] = list(range(len(self.parameters)))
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


def _flat(policy: Policy) -> Floats:
    """An unset number for each weight. It comes from torch, which aligns it to a cache line."""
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


def _for_c(encoder: LeafEncoder) -> tuple[str, int, int, tuple[int, ...]]:
    """Its kind, a sample's entries and the bytes of each, and how many ids each channel has."""
    feature = encoder.feature
    assert isinstance(feature, Vector | Ids | Words)
    counts = tuple(encoder.table.counts.tolist()) if encoder.table else ()
    return encoder.kind, feature.size, np.dtype(feature.dtype).itemsize, counts


class _Noise:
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
