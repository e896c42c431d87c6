"""One layer of a small LSTM on the CPU, with the step-by-step part in csrc/train/lstm.c.

A layer's state is (rows, 2, size): h, then c. The kernel clears it at each episode start.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vecenv import _C
from vecenv.train.model.repeats import with_repeats

_PANEL = 16


def fits(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and _C.lstm_fits(x.shape[-1])


def step(cell: Any, x: Tensor, state: Tensor) -> Tensor:
    """The state after one step, with no gradient."""
    after = state.clone(memory_format=torch.contiguous_format)
    from_x = nn.functional.linear(x, cell.weight_ih, cell.bias_ih)
    from_h = nn.functional.linear(state[:, 0], cell.weight_hh, cell.bias_hh)
    _C.lstm_step(x.shape[1], x.shape[0], from_x.numpy(), from_h.numpy(), after.numpy())
    return after


def segments(cell: Any, x: Tensor, state: Tensor, first: Tensor, places: Tensor | None) -> Tensor:
    """One layer's share of ResettingLSTM.forward."""
    from_x = with_repeats(
        nn.functional.linear(x, cell.weight_ih, cell.bias_ih + cell.bias_hh), places
    )
    outputs: Tensor = _Unroll.apply(from_x, cell.weight_hh, state, first.contiguous())  # type: ignore[no-untyped-call]
    return outputs


def _panels(weights: Tensor) -> Tensor:
    """(depth, columns) as (columns / _PANEL, depth, _PANEL), the order in which it is read."""
    return torch.unflatten(weights, 1, (-1, _PANEL)).transpose(0, 1).contiguous()


def _unroll(first: Tensor, *arrays: Tensor, backward: bool) -> None:
    plain = tuple(array.detach().numpy() for array in arrays)
    _C.lstm_unroll(arrays[1].shape[2], first.numpy(), plain, backward)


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
        _unroll(first, _panels(weight.T), state, gates, c_before, outputs, h_before, backward=False)
        context.save_for_backward(first, weight, gates, c_before, h_before)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        first, weight, gates, c_before, h_before = context.saved_tensors
        d_state, d_gates = gates.new_zeros(len(first), 2, weight.shape[1]), torch.empty_like(gates)
        d_outputs = gradients[0].contiguous()
        _unroll(first, _panels(weight), d_state, gates, c_before, d_outputs, d_gates, backward=True)
        return d_gates, d_gates.T @ h_before, d_state, None
