"""Adds a head that predicts the next observation, and trains the network on its error too."""

import torch
from torch import Tensor, nn

from vecenv.train import Minibatch, Outputs, train


class NextObservation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head = nn.Linear(width + 1, 4)

    def forward(self, batch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        predicted = self.head(torch.cat([outputs.hidden, batch.discrete_actions], 2))
        errors = (predicted[:, :-1] - batch.obs[:, 1:]).square().mean(2)
        same_episode = (batch.mask & ~batch.dones)[:, :-1]
        return {"prediction": 0.1 * errors[same_episode].mean()}


if __name__ == "__main__":
    train("cartpole", extra_loss=NextObservation, total_timesteps=20_000)
