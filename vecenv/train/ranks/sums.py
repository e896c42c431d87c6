"""Moments, gradients and buffers over all the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from vecenv.train.ranks.base import Ranks


def pooled(parts: Sequence[Any]) -> tuple[Any, ...]:
    """Join several (count, mean, variance) into one. Each of the three is a number or a vector.

    A part with a negative count is taken out. Deviations are from the joint mean, so nothing is
    lost where a mean is far larger than its standard deviation.
    """
    if len(parts) == 1:
        return tuple(parts[0])
    _, first_mean, first_variance = parts[0]  # which are kept where there are no samples
    count = sum(n for n, _, _ in parts)
    # Arithmetic on flags stands for `if` here, as it suits both numbers and vectors.
    is_empty = count == 0
    divisor = count + is_empty
    mean = first_mean + sum(n * (own - first_mean) for n, own, _ in parts) / divisor
    squares = sum(n * (variance + (own - mean) * (own - mean)) for n, own, variance in parts)
    squares = (squares > 0) * squares  # rounding can leave it just below 0
    return count, mean, squares / divisor + is_empty * first_variance


def sum_gradients(ranks: Ranks, parameters: Sequence[nn.Parameter], weight: float) -> None:
    """A parameter that no rank's loss reached keeps no gradient, so that Adam leaves it alone."""
    if ranks.count == 1:
        return
    for parameter in parameters:
        if not parameter.numel():  # or the norm would have one more term on some ranks
            parameter.grad = None
    learning = [x for x in parameters if x.requires_grad and x.numel()]
    parts = [x.new_zeros(x.numel()) if x.grad is None else x.grad.flatten() for x in learning]
    # A flag for each parameter is summed with the gradients: did this rank's loss reach it?
    reached = learning[0].new_ones(len(learning))
    missing = [at for at, x in enumerate(learning) if x.grad is None]
    if missing:
        reached[missing] = 0
    flat = torch.cat([*parts, reached]).float()
    ranks.sum(flat, weight)
    *sums, reached = flat.split([*map(len, parts), len(learning)])
    used = reached.tolist() if missing else [True] * len(learning)
    for parameter, total, is_used in zip(learning, sums, used, strict=True):
        if is_used:  # into the parameter's own layout, which the fused Adam needs
            own = torch.empty_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = own.copy_(total.view_as(parameter))


def copy_buffers(ranks: Ranks, module: nn.Module) -> None:
    """Rank 0's, to all. Those of a user's module may follow the data, as BatchNorm's do."""
    if ranks.count > 1 and (buffers := list(module.buffers())):
        for own, first in zip(buffers, ranks.broadcast([x.cpu() for x in buffers]), strict=True):
            own.data.copy_(first)


def copy_state(ranks: Ranks, module: nn.Module) -> None:
    """Rank 0's, to all. A user's instance was not built from the run's seed."""
    if ranks.count > 1:
        state = {k: x.cpu() if torch.is_tensor(x) else x for k, x in module.state_dict().items()}
        module.load_state_dict(ranks.broadcast(state))
