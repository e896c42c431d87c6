"""Embeds category ids, with a fast path in C for bytes on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vecenv import _C


class Embedded(nn.Module):
    """Takes ids in groups of `len(counts)`, and gives for each group the sum of their table rows.

    Column c of a group has `counts[c]` rows of its own. A sample's sums lie side by side.
    """

    offsets: Tensor

    def __init__(self, counts: Any, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(int(counts.sum()), size) / math.sqrt(len(counts)))
        self.register_buffer("offsets", torch.as_tensor(counts.cumsum() - counts), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        groups = ids.reshape(-1, len(self.offsets))
        if ids.is_cpu and ids.dtype == torch.uint8:
            run: Any = _SumRows.apply if torch.is_grad_enabled() else _sum_rows
            sums: Tensor = run(self.table, groups.contiguous(), self.offsets)
        else:
            sums = nn.functional.embedding_bag(groups + self.offsets, self.table, mode="sum")
        return sums.view(len(ids), -1)


def _sum_rows(table: Tensor, groups: Tensor, offsets: Tensor) -> Tensor:
    sums = table.new_zeros(groups.shape[0], table.shape[1])
    _C.embed(groups.numpy(), offsets.numpy(), table.detach().numpy(), sums.numpy(), False)
    return sums


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, groups: Tensor, offsets: Tensor) -> Tensor:
        context.ids, context.shape = (groups.numpy(), offsets.numpy()), table.shape
        return _sum_rows(table, groups, offsets)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        table, (groups, offsets) = gradients[0].new_zeros(context.shape), context.ids
        _C.embed(groups, offsets, table.numpy(), gradients[0].contiguous().numpy(), True)
        return table, None, None
