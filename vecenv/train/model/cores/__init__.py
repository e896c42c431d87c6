"""The built-in recurrent cores. A new one needs a file here, its twin in csrc/train/network/, an
entry in CORES, and its name in `BUILT_IN_CORES` of config/names.py.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vecenv.train.model.cores.gru import build_gru
from vecenv.train.model.cores.lru import build_lru, lru_shapes
from vecenv.train.model.cores.lstm import ResettingLSTM
from vecenv.train.model.cores.own import OwnCore


class BuiltInCore(NamedTuple):
    name: str
    build: Callable[[int, int, float], ResettingLSTM | OwnCore]  # from width, layers, forget_bias
    cells: str  # the name of its list of layers, in the saved weights
    layer_shapes: Callable[[int], dict[str, tuple[int, ...]]]  # of its parameters, from the width


def _gated_shapes(gates: int, width: int) -> dict[str, tuple[int, ...]]:
    """Of torch's cells: "ih" is from the input, and "hh" from the last hidden state."""
    weight, bias = (gates * width, width), (gates * width,)
    return {"weight_ih": weight, "bias_ih": bias, "weight_hh": weight, "bias_hh": bias}


CORES = {
    core.name: core
    for core in (
        BuiltInCore("lstm", ResettingLSTM, "cells", partial(_gated_shapes, 4)),
        BuiltInCore("gru", build_gru, "module.cells", partial(_gated_shapes, 3)),
        BuiltInCore("lru", build_lru, "module.cells", lru_shapes),
    )
}
