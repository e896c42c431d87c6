"""The recurrent cores. A new one needs a file here, an entry in CORES, and its name in
`BUILT_IN_CORES` of config/names.py.
"""

from collections.abc import Callable
from typing import NamedTuple

from vecenv.train.model.cores.gru import build_gru
from vecenv.train.model.cores.lstm import ResettingLSTM
from vecenv.train.model.cores.own import OwnCore


class BuiltInCore(NamedTuple):
    build: Callable[[int, int, float], ResettingLSTM | OwnCore]  # from width, layers, forget_bias
    cells: str  # the name of its list of layers, in the saved weights
    gates: int  # in each layer
    is_compiled: bool  # csrc/train/network/ has it too


CORES = {
    "lstm": BuiltInCore(ResettingLSTM, "cells", gates=4, is_compiled=True),
    "gru": BuiltInCore(build_gru, "module.cells", gates=3, is_compiled=False),
}
