"""The recurrent core: an LSTM whose state is cleared exactly at episode starts.

A small one on the CPU takes the kernel in csrc/train/lstm.c. Torch's kernels know no resets, so for
them one extra time step is inserted before each start. An extra input feature is 1 only there, and
its fixed weight shuts the input and forget gates completely. So the cell and the output become
exactly 0, and no gradient crosses. A sequence grows by the most starts in a row, at worst twofold.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vecenv import _C
from vecenv.train.model.encoders import with_repeats

_SHUT = -1e4  # its sigmoid is exactly 0, whatever the learned weights add
_PANEL = 16  # columns of weights that the kernel reads together


class ResettingLSTM(nn.Module):
    """State is passed in and out, as (rows, layers, 2, size): h, then c. It may have no layers."""

    flag_weight: Tensor

    def __init__(self, size: int, layers: int) -> None:
        super().__init__()
        self.size = size
        self.cells = nn.ModuleList(nn.LSTMCell(size, size) for _ in range(layers))
        for name, parameter in self.cells.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
        # torch orders the gates input, forget, cell, output.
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
            if _kernel_fits(x) and not torch.is_grad_enabled():
                after.append(_kernel_step(cell, x, before))
            else:
                after.append(torch.stack(cell(x, before.unbind(1)), 1))
            x = after[-1][:, 0]
        return x, torch.stack(after, 1) if after else state

    def forward(
        self, x: Tensor, state: Tensor, first: Tensor, places: Tensor | None = None
    ) -> Tensor:
        """Whole segments, where `first` (rows, steps) marks starts. Gives (rows * steps, size).

        x has that shape too, unless `places` says which of its rows each sample reads.
        """
        if not _kernel_fits(x):
            return self._with_inserted_steps(with_repeats(x, places), state, first)
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            x, places = _kernel_unroll(cell, x, before, first, places), None
        return x

    def _with_inserted_steps(self, x: Tensor, state: Tensor, first: Tensor) -> Tensor:
        rows, steps = first.shape
        # A start on the first step needs no extra one: clear the state that it is given.
        state = state * ~first[:, 0, None, None, None]
        inserted = first.cumsum(1) - first[:, :1].long()
        times = torch.arange(steps, device=x.device) + inserted
        length = steps + int(inserted.max())
        places = (times * rows + torch.arange(rows, device=x.device)[:, None]).flatten()

        flag = x.new_ones(length * rows).index_fill_(0, places, 0).view(length, rows, 1)
        x = x.new_zeros(length * rows, self.size).index_copy(0, places, x)
        x = x.view(length, rows, self.size)
        for layer, cell in enumerate(self.cells):
            assert isinstance(cell, nn.LSTMCell)
            weight_ih = torch.cat([cell.weight_ih, self.flag_weight], 1)
            x, _, _ = torch.lstm(
                torch.cat([x, flag], 2),
                [part[None].contiguous() for part in state[:, layer].unbind(1)],
                [weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh],
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=False,
            )
        return x.flatten(0, 1).index_select(0, places)


def _kernel_fits(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and _C.lstm_fits(x.shape[-1])


def _kernel_step(cell: Any, x: Tensor, state: Tensor) -> Tensor:
    """One layer's state, (rows, 2, size), after one step, with no gradient."""
    after = state.clone(memory_format=torch.contiguous_format)
    from_x = nn.functional.linear(x, cell.weight_ih, cell.bias_ih)
    from_h = nn.functional.linear(state[:, 0], cell.weight_hh, cell.bias_hh)
    _C.lstm_step(x.shape[1], x.shape[0], from_x.numpy(), from_h.numpy(), after.numpy())
    return after


def _kernel_unroll(
    cell: Any, x: Tensor, state: Tensor, first: Tensor, places: Tensor | None
) -> Tensor:
    """One layer's share of ResettingLSTM.forward."""
    from_x = with_repeats(
        nn.functional.linear(x, cell.weight_ih, cell.bias_ih + cell.bias_hh), places
    )
    outputs: Tensor = _Unroll.apply(from_x, cell.weight_hh, state, first.contiguous())  # type: ignore[no-untyped-call]
    return outputs


def _panels(weights: Tensor) -> Tensor:
    """(depth, columns) as (columns / _PANEL, depth, _PANEL), the order in which it is read."""
    return torch.unflatten(weights, 1, (-1, _PANEL)).transpose(0, 1).contiguous()


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().numpy() for tensor in tensors]


class _Unroll(torch.autograd.Function):
    """It overwrites `gates`, which must be used nowhere else, with the gates' outputs."""

    @staticmethod
    def forward(
        context: Any, gates: Tensor, weight: Tensor, state: Tensor, first: Tensor
    ) -> Tensor:
        outputs, c_before, h_before = (
            gates.new_empty(len(gates), state.shape[2]) for _ in range(3)
        )
        state = state.clone(memory_format=torch.contiguous_format)
        arrays = _arrays(first, _panels(weight.T), gates, c_before, state, outputs, h_before)
        _C.lstm_unroll(weight.shape[1], *arrays)
        context.save_for_backward(first, weight, gates, c_before, h_before)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        first, weight, gates, c_before, h_before = context.saved_tensors
        d_state, d_gates = gates.new_zeros(len(first), 2, weight.shape[1]), torch.empty_like(gates)
        d_outputs = gradients[0].contiguous()
        arrays = _arrays(first, _panels(weight), gates, c_before, d_state, d_outputs, d_gates)
        _C.lstm_unroll_backward(weight.shape[1], *arrays)
        return d_gates, d_gates.T @ h_before, d_state, None
