"""An LSTM whose state is cleared exactly at episode starts.

Torch's fused kernels know no resets, so one extra time step is inserted before each start. An extra
input feature is 1 only there, and its fixed weight shuts the input and forget gates completely. So
the cell and the output become exactly 0, and no gradient crosses. A sequence grows by the most
starts in a row, at worst twofold.
"""

import torch
from torch import Tensor, nn

_SHUT = -1e4  # its sigmoid is exactly 0, whatever the learned weights add


class ResettingLSTM(nn.Module):
    """State is passed in and out, as (rows, layers, 2, size): h, then c. It may have no layers."""

    flag_weight: Tensor

    def __init__(self, size: int, layers: int, forget_bias: float = 0.0) -> None:
        super().__init__()
        self.size, self.remembers = size, layers > 0
        self.cells = nn.ModuleList(nn.LSTMCell(size, size) for _ in range(layers))
        for name, parameter in self.cells.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            else:
                nn.init.orthogonal_(parameter)
        # torch orders the gates input, forget, cell, output.
        for cell in self.cells:
            nn.init.constant_(cell.get_parameter("bias_ih")[size : 2 * size], forget_bias)
        flag_weight = torch.tensor([_SHUT, _SHUT, 0, 0]).repeat_interleave(size)[:, None]
        self.register_buffer("flag_weight", flag_weight, persistent=False)

    def initial_state(self, rows: int) -> Tensor:
        return self.flag_weight.new_zeros(rows, len(self.cells), 2, self.size)

    def step(self, x: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One time step: x is (rows, size), and `first` (rows,) marks episode starts, if any."""
        if first is not None:
            state = state.masked_fill(first[:, None, None, None], 0)
        after = []
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            after.append(torch.stack(cell(x, before.unbind(1)), 1))
            x = after[-1][:, 0]
        return x, torch.stack(after, 1) if after else state

    def forward(self, x: Tensor, state: Tensor, first: Tensor, first_on_cpu: Tensor) -> Tensor:
        """Whole segments. `first` is (rows, steps); x and the result are (rows * steps, size)."""
        rows, steps = first.shape
        # A start on the first step needs no extra one: clear the state that it is given.
        state = state.masked_fill(first[:, 0, None, None, None], 0)
        # Each step moves later by the extra steps before it. `places` are in (length, rows), flat.
        inserted = first.cumsum(1) - first[:, :1].long()
        times = torch.arange(steps, device=x.device) + inserted
        length = steps + int(first_on_cpu[:, 1:].sum(1).max())
        places = (times * rows + torch.arange(rows, device=x.device)[:, None]).flatten()

        flag = x.new_ones(length * rows).index_fill_(0, places, 0).view(length, rows, 1)
        x = x.new_zeros(length * rows, self.size).index_copy(0, places, x)
        x = x.view(length, rows, self.size)
        for layer, cell in enumerate(self.cells):
            assert isinstance(cell, nn.LSTMCell)
            weight_ih = torch.cat([cell.weight_ih, self.flag_weight], 1)
            weights = [weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]
            x, _, _ = torch.lstm(
                torch.cat([x, flag], 2),
                [part[None].contiguous() for part in state[:, layer].unbind(1)],
                _in_one_buffer(weights) if x.is_cuda else weights,
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=False,
            )
        return x.flatten(0, 1).index_select(0, places)


def _in_one_buffer(weights: list[Tensor]) -> list[Tensor]:
    """As cuDNN wants them."""
    parts = torch.cat([x.flatten() for x in weights]).split([x.numel() for x in weights])
    return list(map(Tensor.view_as, parts, weights))
