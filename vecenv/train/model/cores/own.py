"""A user's recurrent core, the GRU or the LRU, behind the interface of ResettingLSTM.

Such a core has `initial_state(rows)`, giving a tensor or a tuple of them with rows first, and
`forward(x, state, first)`, from (rows, steps, width) to the same shape and the next state. The rest
of the trainer sees that state as one float tensor of (rows, numbers).
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from vecenv.errors import InputError


class OwnCore(nn.Module):
    remembers = True
    module: Any
    anchor: Tensor  # which follows the module from device to device

    def __init__(self, module: Any, size: int, resets_itself: bool = False) -> None:
        """Unless `resets_itself` says so, a trial finds out whether `first` clears its state."""
        super().__init__()
        if not isinstance(module, nn.Module) or not hasattr(module, "initial_state"):
            raise InputError(
                "a core must be an nn.Module with initial_state(rows) and forward(x, state, "
                f"first), got {type(module).__name__}"
            )
        self.module = module.cpu()
        self.size = size
        self.register_buffer("anchor", torch.zeros(()), persistent=False)
        with torch.no_grad():
            state = self.module.initial_state(3)
            self.is_tuple = isinstance(state, tuple | list)
            self.tuple_type = getattr(type(state), "_make", tuple)  # a NamedTuple has `_make`
            parts = state if self.is_tuple else [state]
            if not parts or not all(isinstance(x, Tensor) and x.shape[:1] == (3,) for x in parts):
                raise InputError(
                    "the core's initial_state(3) must give a tensor of shape (3, ...), or a tuple "
                    f"of such, but gave {_shapes(state)}"
                )
            self.shapes = [tuple(part.shape[1:]) for part in parts]
            self.dtypes = [part.dtype for part in parts]
            self.resets_itself = resets_itself or self._resets_itself()

    def _resets_itself(self) -> bool:
        """Whether it forgets the earlier steps at a `first` in mid-segment, and only then."""
        x = torch.randn(2, 5, self.size, generator=torch.Generator().manual_seed(0))
        never = torch.zeros(2, 5, dtype=torch.bool)
        first = never.index_fill(1, torch.tensor(3), True)

        def outputs(start: int, first: Tensor) -> Tensor:
            """From step 3 on, and in a further call, which shows what its state kept."""
            y, state = self._call(x[:, start:], self._initial(2), first[:, start:])
            return torch.cat([y[:, -2:], self._call(x, state, never)[0]], 1)

        marked, unmarked, fresh = outputs(0, first), outputs(0, never), outputs(3, first)
        forgets_when_told = torch.allclose(marked, fresh, rtol=1e-4, atol=1e-6)
        forgets_anyway = torch.allclose(unmarked, fresh, rtol=1e-2, atol=1e-4)
        return forgets_when_told and not forgets_anyway

    def initial_state(self, rows: int) -> Tensor:
        return self._initial(rows).detach()

    def step(self, x: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if first is None:
            first = torch.zeros_like(x[:, 0], dtype=torch.bool)
        else:
            state = self._reset(state, first)
        y, state = self._call(x[:, None], state, first[:, None])
        return y[:, 0], state

    def forward(self, x: Tensor, state: Tensor, first: Tensor, first_on_cpu: Tensor) -> Tensor:
        """A core that does not reset itself gets the segments in pieces, cut at each start."""
        rows, steps = first.shape
        x, outputs = x.view(rows, steps, self.size), []
        starts = first_on_cpu[:, 1:].any(0)
        cuts = [] if self.resets_itself else (starts.nonzero()[:, 0] + 1).tolist()
        for start, end in itertools.pairwise([0, *cuts, steps]):
            state = self._reset(state, first[:, start])
            y, state = self._call(x[:, start:end], state, first[:, start:end])
            outputs.append(y)
        return torch.cat(outputs, 1).flatten(0, 1)

    def _initial(self, rows: int) -> Tensor:
        return self._joined(self.module.initial_state(rows), rows, "initial_state")

    def _reset(self, state: Tensor, first: Tensor) -> Tensor:
        return torch.where(first[:, None], self._initial(state.shape[0]), state)

    def _call(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.shape[0]
        pieces = state.split([math.prod(shape) for shape in self.shapes], 1)
        # Copies, since the state is stored and a core may change its own in place.
        parts = [
            piece.reshape(rows, *shape).to(dtype, copy=True, memory_format=torch.contiguous_format)
            for piece, shape, dtype in zip(pieces, self.shapes, self.dtypes, strict=True)
        ]
        result = self.module(x, self.tuple_type(parts) if self.is_tuple else parts[0], first)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"the core must return (output, state), but gave {_shapes(result)}")
        y, after = result
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise InputError(
                f"the core's output must have the shape of its input, {_shapes(x)}, but has "
                f"{_shapes(y)}"
            )
        return y, self._joined(after, rows, "forward")

    def _joined(self, state: Any, rows: int, source: str) -> Tensor:
        parts = list(state) if isinstance(state, tuple | list) else [state]
        expected = [(rows, *shape) for shape in self.shapes]
        if [tuple(getattr(part, "shape", ())) for part in parts] != expected:
            wanted = tuple(expected) if self.is_tuple else expected[0]
            raise InputError(
                f"the core's state must keep the shape {wanted}, but its {source} gave "
                f"{_shapes(state)}"
            )
        return torch.cat([part.reshape(rows, -1).to(self.anchor) for part in parts], 1)


def _shapes(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_shapes, value))
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
