"""The heads: a value, and categorical and normal distributions over the parts of an action.

An action is kept in two parts: `discrete` (rows, K), counted from 0, and `continuous` (rows, D), in
which a bounded Box spans -1 to 1. decoding.py shifts, scales and clips the env's copy.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from vecenv.train.model.description import Actions, Dense
from vecenv.train.model.encoders import linear
from vecenv.train.model.reward_scale import RewardScale
from vecenv.train.model.segments import Floats

# Finite, so that an agent with no legal action still has a distribution; padding is lower still.
_ILLEGAL, _PADDING = -1e9, -1e30
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# A bounded Box spans -1 to 1, so at a standard deviation of 2 most actions are already clipped.
LOG_STD_BOUNDS = (-10.0, math.log(2))


class Action(NamedTuple):
    discrete: Tensor
    continuous: Tensor


class Noise(NamedTuple):
    """The random numbers of some rows' actions, in NumPy."""

    uniform: Floats  # (rows, K), at least 0 and below 1
    normal: Floats  # (rows, D)


Randomness = Noise | torch.Generator | None  # None is for the likeliest actions


class Distribution(NamedTuple):
    log_probs: Tensor | None  # (rows, K, most choices)
    mean: Tensor  # (rows, D)
    log_std: Tensor  # (D,)

    def sample(self, randomness: Randomness) -> Action:
        continuous = self.mean
        if randomness and continuous.numel():
            if isinstance(randomness, Noise):
                normal = torch.from_numpy(randomness.normal)
            else:
                normal = torch.empty_like(continuous).normal_(generator=randomness)
            continuous = continuous + self.log_std.exp() * normal.to(continuous.dtype)
        if self.log_probs is None:
            return Action(continuous[:, :0].long(), continuous)
        if not randomness:
            return Action(self.log_probs.argmax(-1), continuous)
        # One draw for each categorical, where multinomial makes one for each option. The threshold
        # is above 0 and at most the total, so an option of probability 0 never reaches it first.
        reached = self.log_probs.exp().cumsum(-1)
        total = reached[..., -1:]
        if isinstance(randomness, Noise):
            uniform = torch.from_numpy(randomness.uniform[..., None])
        else:
            uniform = torch.empty_like(total).uniform_(generator=randomness)
        return Action((reached < total * (1 - uniform)).sum(-1), continuous)

    def log_prob(self, action: Action) -> Tensor:
        terms = []
        if self.log_probs is not None:
            terms.append(self.log_probs.gather(2, action.discrete[..., None]).sum((1, 2)))
        if self.mean.numel():
            z = (action.continuous - self.mean) * (-self.log_std).exp()
            terms.append(-(0.5 * z * z + self.log_std + _HALF_LOG_2PI).sum(1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        normal = (self.log_std + 0.5 + _HALF_LOG_2PI).sum().expand(len(self.mean))
        if self.log_probs is None:
            return normal
        return normal - (self.log_probs.exp() * self.log_probs).sum((1, 2))


class ActionHead(nn.Module):
    columns: Tensor  # (K, most choices): each choice's logit, or the one after the last
    unpadded: Tensor  # each logit's place among those

    def __init__(self, actions: Actions, layer: Dense) -> None:
        super().__init__()
        self.num_logits, self.num_continuous = actions.num_logits, actions.num_continuous
        self.out = linear(*layer, gain=0.01)
        self.log_std = nn.Parameter(torch.full((self.num_continuous,), -0.5))
        counts = torch.tensor(actions.choices)
        exists = torch.arange(max(actions.choices, default=0)) < counts[:, None]
        columns = (exists.flatten().cumsum(0) - 1).view_as(exists).where(exists, self.num_logits)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("unpadded", exists.flatten().nonzero()[:, 0], persistent=False)

    def bound_log_std(self) -> None:
        """While no reward tells actions apart, the entropy bonus would raise it without end."""
        if self.num_continuous:
            self.log_std.data.clamp_(*LOG_STD_BOUNDS)

    def probabilities(self, distribution: Distribution) -> Tensor:
        """Of every choice, side by side as in an action mask."""
        if distribution.log_probs is None:
            return distribution.mean[:, :0]
        return distribution.log_probs.flatten(1).index_select(1, self.unpadded).exp()

    def forward(self, hidden: Tensor, action_mask: Tensor | None) -> Distribution:
        logits, mean = self.out(hidden).split([self.num_logits, self.num_continuous], 1)
        if not self.num_logits:
            return Distribution(None, mean, self.log_std)
        if action_mask is not None:
            logits = logits.masked_fill(~action_mask, _ILLEGAL)
        shape = (logits.shape[0], *self.columns.shape)
        if self.num_logits < self.columns.numel():
            padded = nn.functional.pad(logits, (0, 1), value=_PADDING)
            logits = padded.index_select(1, self.columns.flatten())
        return Distribution(logits.reshape(shape).log_softmax(-1), mean, self.log_std)


class ValueHead(nn.Module):
    """Predicts in the env's own units, but learns in standard deviations of the returns (PopArt).

    So one value-loss weight suits returns near 1 and near 1,000. value_scale.py sets the units.
    """

    moments: Tensor  # total weight, then the weighted sums of returns and of their squares
    mean: Tensor
    std: Tensor

    def __init__(self, layer: Dense) -> None:
        super().__init__()
        self.out = linear(*layer, gain=0.0)  # until a reward is seen, every advantage is exactly 0
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))
        self.rewards = RewardScale()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The sums stay on the CPU, where reading them waits for nothing. MPS has no float64."""
        kept = {"moments": self._buffers.pop("moments")}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._buffers = kept | self._buffers
        return self

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.std, self.out(hidden)[:, 0])
