"""The GRU. It is written as a user's own core would be, so it is also an example of one."""

import torch
from torch import Tensor, nn

from vecenv.train.model.cores.own import OwnCore


class GRU(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.cells = nn.ModuleList(nn.GRUCell(width, width) for _ in range(layers))
        self.width = width
        for name, parameter in self.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            else:
                nn.init.orthogonal_(parameter)

    def initial_state(self, rows: int) -> Tensor:
        return next(self.parameters()).new_zeros(rows, len(self.cells), self.width)

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        last = []
        for cell, h in zip(self.cells, state.unbind(1), strict=True):
            outputs = []
            for step, starts in zip(x.unbind(1), first.unbind(1), strict=True):
                h = cell(step, h.masked_fill(starts[:, None], 0))
                outputs.append(h)
            x = torch.stack(outputs, 1)
            last.append(h)
        return x, torch.stack(last, 1)


def build_gru(width: int, layers: int, _forget_bias: float) -> OwnCore:
    return OwnCore(GRU(width, layers), width)
