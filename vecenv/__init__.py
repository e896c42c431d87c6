"""Steps many reinforcement-learning environments through one block of shared memory.

The names in `__all__` here, in `vecenv.compat` and in `vecenv.train` are public, and no others.
"""

import importlib.util as _util
import pkgutil as _pkgutil
from typing import TYPE_CHECKING

if _util.find_spec("vecenv._C") is None:
    # A checkout hides the installed package, and after `pip install .` only that has the extension.
    __path__ = _pkgutil.extend_path(__path__, __name__)
    if _util.find_spec("vecenv._C") is None:
        raise ImportError("vecenv's C extension is not built: run `pip install .` in the checkout")

from vecenv import compat
from vecenv.adapters.batched import BatchedEnv
from vecenv.adapters.ports import NativeEnv, get_include
from vecenv.errors import (
    CallError,
    InputError,
    MismatchError,
    MissingAttributeError,
    NotFiniteError,
    ObservationError,
    RankError,
    StateError,
    VecEnvError,
    WorkerError,
    WorkerTimeoutError,
)
from vecenv.jit.env import JitEnv
from vecenv.lazy import exports as _exports
from vecenv.rows.batch import Batch

if TYPE_CHECKING:
    from vecenv.engine.make import make
    from vecenv.engine.vec_env import VecEnv
    from vecenv.tools.autotune import Tuning, autotune
    from vecenv.tools.check_port import check_port

__all__ = [
    "Batch",
    "BatchedEnv",
    "CallError",
    "InputError",
    "JitEnv",
    "MismatchError",
    "MissingAttributeError",
    "NativeEnv",
    "NotFiniteError",
    "ObservationError",
    "RankError",
    "StateError",
    "Tuning",
    "VecEnv",
    "VecEnvError",
    "WorkerError",
    "WorkerTimeoutError",
    "autotune",
    "check_port",
    "compat",
    "get_include",
    "make",
]

# Every worker imports this package, and needs none of these, so they are loaded on first use.
_LAZY = {
    "make": "engine.make",
    "VecEnv": "engine.vec_env",
    "Tuning": "tools.autotune",
    "autotune": "tools.autotune",
    "check_port": "tools.check_port",
}
__getattr__, __dir__ = _exports(globals(), _LAZY)
