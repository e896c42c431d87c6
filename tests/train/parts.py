"""Cores, encoders and losses that a run can import by name."""

import logging

import torch
from torch import nn


class Heedless(nn.Module):
    """It ignores `first`, starts from a learnt state, and counts its steps in place."""

    def __init__(self, width):
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)
        self.start = nn.Parameter(torch.randn(width))

    def initial_state(self, rows):
        return self.start.expand(rows, -1), torch.zeros(rows, dtype=torch.long)

    def forward(self, x, state, first):
        y, h = self.gru(x, state[0][None])
        return y, (h[0], state[1].add_(x.shape[1]))


class Leaky(nn.Module):
    """A running mean of its inputs, from a state of ones. It uses `len` and logs, as people do."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def initial_state(self, rows):
        return torch.ones(rows, self.layer.in_features)

    def forward(self, x, state, first):
        logging.getLogger(__name__).debug("forward")
        outputs = []
        for t in range(x.shape[1]):
            state = torch.where(first[:, t, None], self.initial_state(len(x)), state)
            outputs.append(state := (state + self.layer(x[:, t])) / 2)
        return torch.stack(outputs, 1), state


def encoder(space):
    return nn.Sequential(nn.Linear(space.shape[0], 5), nn.Tanh())


def push_left(batch, outputs):
    return {"left": -5 * outputs.logits[:, :, 0, 0]}


class ValueCopy(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(width, 1)

    def forward(self, batch, outputs):
        return {"copy": (self.head(outputs.hidden)[..., 0] - batch.rewards).square()}
