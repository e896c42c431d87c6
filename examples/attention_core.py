"""A recurrent core that attends to the last few steps of the episode.

python -m vecenv --env memory --core examples.attention_core:Attention
"""

import torch
from torch import Tensor, nn

from vecenv.train import train

State = tuple[Tensor, Tensor]


class Attention(nn.Module):
    def __init__(self, width: int, window: int = 8) -> None:
        super().__init__()
        self.width, self.window = width, window
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.by_age = nn.Parameter(torch.randn(window, width))  # added to the keys

    def initial_state(self, rows: int) -> State:
        """The inputs before this step, and whether each belongs to this episode."""
        past = torch.zeros(rows, self.window - 1, self.width, device=self.by_age.device)
        return past, torch.zeros_like(past[..., 0], dtype=torch.bool)

    def forward(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        past, valid = state
        inputs, masks = torch.cat([past, x], 1), []
        for starts in first.unbind(1):
            masks.append(torch.cat([valid & ~starts[:, None], torch.ones_like(valid[:, :1])], 1))
            valid = masks[-1][:, 1:]
        keys, values = (  # each as (rows, steps, width, window)
            layer(inputs).unfold(1, self.window, 1) for layer in (self.key, self.value)
        )
        scores = (self.query(x)[..., None] * (keys + self.by_age.T)).sum(2) / self.width**0.5
        weights = scores.masked_fill(~torch.stack(masks, 1), -1e9).softmax(-1)
        return (values * weights[:, :, None]).sum(3), (inputs[:, 1 - self.window :], valid)


if __name__ == "__main__":
    train("memory", core="examples.attention_core:Attention", target_return=0.9)
