"""A linear recurrent unit (Orvieto et al., 2023), whose input also steers its decay and its angle.

Each unit holds a complex number h. At each step,

    h = (1 - leak) * exp(i * angle) * h + sqrt(1 - (1 - leak)²) * input

The leak, the angle and the input depend on the step's own x, and never on h. So the recurrence has
no matrix product, and its gradient fades only by the leak. csrc/train/kernels/cells.h has the same,
with some of the constants below. Saved weights depend on all of them.

The units turn at different speeds, which tells how long ago an input came. An episode's first step
has a leak of 1. That clears h, and writes the first input at full strength: a slow unit takes in a
later one up to twenty times more weakly, so a cue at the start stands out.
"""

import math

import torch
from torch import Tensor, nn

from vecenv.train.model.cores.own import OwnCore

# Steering is weak, because an error in it adds up over the steps.
_LEAK_STEERING, _ANGLE_STEERING = 0.1, 0.02
_LEAST_LEAK = 1e-6  # with none, rounding could make h grow for ever
_NORM_EPSILON = 0.01  # so that a state near zero is not magnified
_SLOWEST_LEAK, _FASTEST_LEAK = 0.001, 0.3
_STILL_SHARE = 0.25  # of the units, which never turn, and so hold sums and counts
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def spectrum(width: int) -> Tensor:
    """As (3, width): each unit's unsteered leak, as a logit, and angle, and its angle's steering.

    The angles are evenly spaced. Multiples of the golden ratio spread the leaks evenly among any
    neighbouring angles.
    """
    units = torch.arange(width, dtype=torch.float64, device="cpu")
    leaks = _SLOWEST_LEAK * (_FASTEST_LEAK / _SLOWEST_LEAK) ** (units * _GOLDEN_RATIO).frac()
    still = int(_STILL_SHARE * width)
    angles = math.pi * (units - still).clamp(min=0) / (width - still)
    return torch.stack([leaks.logit(), angles, _ANGLE_STEERING * (angles > 0)]).float()


def lru_shapes(width: int) -> dict[str, tuple[int, ...]]:
    return {
        "gates.weight": (4 * width, width),
        "gates.bias": (4 * width,),
        "from_real.weight": (width, width),
        "from_real.bias": (width,),
        "from_imaginary.weight": (width, width),
    }


class LRULayer(nn.Module):
    """Complex numbers are pairs of a real and an imaginary tensor, as ONNX has no others."""

    spectrum: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = nn.Linear(width, 4 * width)  # the input's two parts, the leak and the angle
        self.from_real = nn.Linear(width, width)
        self.from_imaginary = nn.Linear(width, width, bias=False)
        self.register_buffer("spectrum", spectrum(width), persistent=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)  # so nothing is steered at first
        nn.init.normal_(self.gates.weight[: 2 * width], std=0.6 / math.sqrt(width))
        for readout in (self.from_real, self.from_imaginary):
            nn.init.normal_(readout.weight, std=0.1 / math.sqrt(width))

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """x is (rows, steps, width), and the state (rows, 2, width)."""
        real, imaginary, leak, angle = self.gates(x).chunk(4, 2)
        logits, angles, steering = self.spectrum.unbind()
        leak = torch.sigmoid(logits + _LEAK_STEERING * leak)
        leak = (_LEAST_LEAK + (1 - _LEAST_LEAK) * leak).masked_fill(first[..., None], 1)
        angle = angles + steering * angle
        gain = (leak * (2 - leak)).sqrt()
        decays = torch.stack([(1 - leak) * angle.cos(), (1 - leak) * angle.sin()], 2)
        h = _scan(decays, torch.stack([gain * real, gain * imaginary], 2), state[:, None])

        # A still unit sums its input, and can grow far larger than the others.
        normalized = h * (h.square().mean((2, 3), keepdim=True) + _NORM_EPSILON).rsqrt()
        real, imaginary = normalized.unbind(2)
        return torch.relu(self.from_real(real) + self.from_imaginary(imaginary)), h[:, -1]


def _times(a: Tensor, b: Tensor) -> Tensor:
    """Of complex numbers, as (rows, steps, 2, width)."""
    (a_real, a_imaginary), (b_real, b_imaginary) = a.unbind(2), b.unbind(2)
    real = a_real * b_real - a_imaginary * b_imaginary
    return torch.stack([real, a_real * b_imaginary + a_imaginary * b_real], 2)


def _scan(decays: Tensor, inputs: Tensor, before: Tensor) -> Tensor:
    """Every h[t] = decays[t] * h[t - 1] + inputs[t], where h[-1] is `before`.

    Two steps together have the form of one. So it solves the problem of half the length, and then
    fills in the steps between: 1,024 steps take ten rounds of torch's calls, and not 1,024.
    """
    if (steps := inputs.shape[1]) == 1:
        return _times(decays, before) + inputs
    if steps % 2:
        earlier = _scan(decays[:, :-1], inputs[:, :-1], before)
        return torch.cat([earlier, _scan(decays[:, -1:], inputs[:, -1:], earlier[:, -1:])], 1)
    even_decays, odd_decays = decays.unflatten(1, (-1, 2)).unbind(2)
    even_inputs, odd_inputs = inputs.unflatten(1, (-1, 2)).unbind(2)
    odd = _scan(
        _times(odd_decays, even_decays), _times(odd_decays, even_inputs) + odd_inputs, before
    )
    even = _times(even_decays, torch.cat([before, odd[:, :-1]], 1)) + even_inputs
    return torch.stack([even, odd], 2).flatten(1, 2)


class LRU(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.cells = nn.ModuleList(LRULayer(width) for _ in range(layers))
        self.width = width

    def initial_state(self, rows: int) -> Tensor:
        return next(self.parameters()).new_zeros(rows, len(self.cells), 2, self.width)

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        last = []
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            x, after = cell(x, before, first)
            last.append(after)
        return x, torch.stack(last, 1)


def build_lru(width: int, layers: int, _forget_bias: float) -> OwnCore:
    return OwnCore(LRU(width, layers), width, resets_itself=True)
