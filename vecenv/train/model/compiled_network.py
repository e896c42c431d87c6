"""Binds a Policy to csrc/train/network/, which then acts and learns on that policy's weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv import _C
from vecenv.machine import usable_memory
from vecenv.train.model.cores.lstm import ResettingLSTM
from vecenv.train.model.encoders import SpaceEncoder, grid_counts
from vecenv.train.model.features import VOCABULARY, Feature, Ids, Vector, Words, leaf_key
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.pooling import PoolingEncoder

Floats = NDArray[np.float32]

# The weight, its two copies, Adam's two averages, the gradient and two shards of it; then a save.
_BYTES_PER_PARAMETER = 4 * (8 + 3)
_NOISE_AHEAD = 4096  # a call of torch costs as much as drawing a thousand numbers


def obstacle(policy: Policy) -> str | None:
    """Why this policy cannot be compiled, or None if it can."""
    if policy.device.type != "cpu":
        return f"the device is {policy.device.type}"
    if isinstance(policy.encoder, PoolingEncoder):
        return "the observations vary in size"
    if not isinstance(policy.encoder, SpaceEncoder):
        return "the encoder is your own"
    if not isinstance(policy.core, ResettingLSTM):
        return "the core is not the LSTM"
    for part in policy.features.parts:
        if not isinstance(part, Vector | Ids | Words):
            return f"{leaf_key(part.leaf)} is an image"
    if (dtype := policy.hidden.weight.dtype) != torch.float32:
        return f"the weights are {dtype}"
    if policy.num_parameters * _BYTES_PER_PARAMETER > usable_memory():
        return "its extra copies of the weights would not fit in memory"
    return None


class CompiledNetwork:
    """The policy's parameters become views of one flat array, so they stay the only weights.

    The C keeps copies of them in the order in which it reads them. Call `load` after anything but
    its own optimiser has changed the policy.
    """

    def __init__(
        self, policy: Policy, threads: int, act_threads: int, instruction_set: str | None = None
    ) -> None:
        self.policy = policy
        self.threads, self.act_threads = threads, act_threads
        self.instruction_set = instruction_set or _C.instruction_sets()[0]
        self.spans: dict[nn.Parameter, slice] = {}
        size = 0
        for parameter in _in_flat_order(policy):
            self.spans[parameter] = slice(size, size := size + parameter.numel())
        # From torch, which aligns them to cache lines.
        self.weights, self.gradient, self.adam_mean, self.adam_square = (
            torch.zeros(size, dtype=torch.float32).numpy() for _ in range(4)
        )
        for parameter in self.spans:
            parameter.data = self.view(self.weights, parameter).copy_(parameter.data)
        actor = policy.actor
        assert isinstance(policy.core, ResettingLSTM)
        self.kernel = _C.Network(
            tuple(map(_describe, policy.features.parts)),
            policy.core.size,
            len(policy.core.cells),
            actor.choices,
            actor.num_continuous,
            self.weights,
            self.gradient,
            self.adam_mean,
            self.adam_square,
            self.instruction_set,
            threads,
        )
        # Uniform numbers are the same however many are drawn at once, unless normal ones intervene.
        ahead = 0 if actor.num_continuous else _NOISE_AHEAD
        self.uniform = _Noise(actor.num_discrete, Tensor.uniform_, ahead)
        self.normal = _Noise(actor.num_continuous, Tensor.normal_)
        self.load()

    def view(self, flat: Floats, parameter: nn.Parameter) -> Tensor:
        """A parameter's share of one of the flat arrays."""
        return torch.from_numpy(flat[self.spans[parameter]]).view_as(parameter)

    def load(self) -> None:
        critic = self.policy.critic
        self.kernel.load(critic.mean.item(), critic.std.item())

    def initial_state(self, rows: int) -> Floats:
        return self.policy.initial_state(rows).numpy()

    def act(
        self,
        inputs: Sequence[NDArray[Any]],
        state: Floats,
        first: NDArray[np.bool_] | None,
        action_mask: NDArray[np.bool_] | None,
        generator: torch.Generator | None,
    ) -> Decision:
        """Policy.act. It draws the same numbers in the same order, and so the same actions."""
        normal = self.normal.draw(len(state), generator)
        uniform = self.uniform.draw(len(state), generator)
        return Decision._make(
            self.kernel.act(
                tuple(inputs), state, first, action_mask, uniform, normal, self.act_threads
            )
        )


class _Noise:
    """A stream of torch's random numbers, drawn at least `ahead` at a time."""

    def __init__(self, columns: int, fill: Callable[..., Tensor], ahead: int = 0) -> None:
        self.columns, self.fill, self.ahead = columns, fill, ahead
        self.generator: torch.Generator | None = None
        self.left = np.empty((0, columns), np.float32)

    def draw(self, rows: int, generator: torch.Generator | None) -> Floats | None:
        if generator is None or not self.columns:
            return None
        left = self.left if generator is self.generator else self.left[:0]
        if len(left) < rows:
            kept = left
            left = np.empty((max(rows, self.ahead // self.columns), self.columns), np.float32)
            left[: len(kept)] = kept
            self.fill(torch.from_numpy(left[len(kept) :]), generator=generator)
        self.generator, self.left = generator, left[rows:]
        return left[:rows]


def _in_flat_order(policy: Policy) -> Iterator[nn.Parameter]:
    """The order of lay_out_parameters in csrc/train/network/build.c."""
    assert isinstance(policy.core, ResettingLSTM)
    yield from policy.encoder.parameters()
    for cell in policy.core.cells:
        yield from map(cell.get_parameter, ("weight_ih", "bias_ih", "weight_hh", "bias_hh"))
    for layer in (policy.hidden, policy.actor.out, policy.critic.out):
        yield from layer.parameters()
    yield policy.actor.log_std


def _describe(part: Feature) -> tuple[str, int, int, tuple[int, ...]]:
    """Its kind, a sample's entries and the bytes of each, and how many ids each channel has."""
    if isinstance(part, Vector):
        return part.kind, part.size, 4, ()
    if isinstance(part, Words):
        return part.kind, part.size, 2, (VOCABULARY,)
    assert isinstance(part, Ids)
    counts = grid_counts(part) if part.is_grid else part.counts.ravel()
    item_bytes = np.dtype(part.dtype).itemsize
    kind = "grid" if part.is_grid else "category"
    return kind, math.prod(part.leaf.shape), item_bytes, tuple(counts.tolist())
