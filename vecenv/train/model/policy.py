"""The network: an encoder, an LSTM, and heads for the action and the value.

Recurrent state is passed in and out, so one policy serves any number of rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv.config.settings import Config
from vecenv.rows.layout import Layout
from vecenv.train.model.cores import ResettingLSTM
from vecenv.train.model.encoders import OwnEncoder, SpaceEncoder, linear
from vecenv.train.model.features import Features, choose_kinds, leaf_key
from vecenv.train.model.heads import ActionHead, Distribution
from vecenv.train.model.repeats import with_repeats, without_repeats

_RETURN_MEMORY = 0.9  # how much of the return statistics each update keeps
_SMALLEST_RETURN_STD = 0.1


class ValueHead(nn.Module):
    """Predicts in the env's own units, but learns in standard deviations of the returns (PopArt).

    So one value-loss weight suits returns near 1 and near 1,000.
    """

    moments: Tensor  # total weight, then the weighted sums of returns and of their squares
    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.out = linear(size, 1, gain=0.0)  # until a reward is seen, every advantage is exactly 0
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.std, self.out(hidden)[:, 0])

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Follow the returns' statistics, leaving every prediction as it was."""
        returns = returns.double()
        seen = torch.stack([returns.new_ones(()), returns.mean(), returns.square().mean()])
        self.moments.lerp_(seen, 1 - _RETURN_MEMORY)
        _, mean, square = self.moments / self.moments[0]
        std = (square - mean * mean).clamp(min=_SMALLEST_RETURN_STD**2).sqrt()
        self.out.weight.mul_(self.std / std)
        self.out.bias.copy_((self.std * self.out.bias + self.mean - mean) / std)
        self.mean.copy_(mean)
        self.std.copy_(std)


class Policy(nn.Module):
    def __init__(
        self,
        config: Config,
        observations: Layout,
        actions: Layout,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        size = config.hidden_size
        self.encoder: nn.Module
        if encoder is None:
            self.features = Features(observations, choose_kinds(observations, config.encoders))
            self.encoder = SpaceEncoder(self.features, size)
        else:
            self.features = Features(
                observations, dict.fromkeys(map(leaf_key, observations.leaves), "own")
            )
            self.encoder = OwnEncoder(encoder, self.features, size)
        self.lstm = ResettingLSTM(size, config.lstm_layers)
        self.hidden = linear(size, 2 * size)  # a layer for the actor beside one for the critic
        self.actor = ActionHead(actions, size)
        self.critic = ValueHead(size)

    @property
    def device(self) -> torch.device:
        return self.critic.std.device

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def step(
        self, inputs: Sequence[NDArray[Any]], state: Tensor, action_mask: NDArray[Any] | None = None
    ) -> tuple[Distribution, Tensor, Tensor]:
        """One time step for some rows: their action distributions, values and next state."""
        x = self.encoder([self.tensor(part) for part in inputs])
        memory, state = self.lstm.step(x, state)
        return *self._heads(
            x, memory, None if action_mask is None else self.tensor(action_mask)
        ), state

    def forward(
        self, inputs: Sequence[Tensor], state: Tensor, first: Tensor, action_mask: Tensor | None
    ) -> tuple[Distribution, Tensor]:
        """Whole segments, as (segments, steps, ...). The results are flat, a sample a row."""
        inputs, places = [part.flatten(0, 1) for part in inputs], None
        if self.features.all_ids and first.is_cpu:
            inputs, places = without_repeats(inputs)
        encoded = self.encoder(inputs)
        memory = x = with_repeats(encoded, places)
        if self.lstm.cells:
            memory = self.lstm(encoded, state, first, places)
        return self._heads(x, memory, None if action_mask is None else action_mask.flatten(0, 1))

    def _heads(
        self, x: Tensor, memory: Tensor, action_mask: Tensor | None
    ) -> tuple[Distribution, Tensor]:
        # What is in plain view goes around the LSTM, which then has only to remember.
        actor, critic = torch.relu(self.hidden(x + memory if self.lstm.cells else x)).chunk(2, 1)
        return self.actor(actor, action_mask), self.critic(critic)
