"""Steps many reinforcement-learning environments through one block of shared memory.

The names in `__all__` here, in `vecenv.compat` and in `vecenv.train` are public, and no others.
"""

import importlib.util as _util
import pkgutil as _pkgutil

if _util.find_spec("vecenv._C") is None:
    # A checkout hides the installed package, and after `pip install .` only that has the extension.
    __path__ = _pkgutil.extend_path(__path__, __name__)
    if _util.find_spec("vecenv._C") is None:
        raise ImportError("vecenv's C extension is not built: run `pip install .` in the checkout")

from vecenv import compat
from vecenv.adapters.batched import BatchedEnv
from vecenv.adapters.native import NativeEnv, get_include
from vecenv.engine.make import make
from vecenv.engine.vec_env import VecEnv
from vecenv.errors import VecEnvError, WorkerError
from vecenv.rows.batch import Batch
from vecenv.tools.autotune import Tuning, autotune
from vecenv.tools.check_port import check_port

__all__ = [
    "Batch",
    "BatchedEnv",
    "NativeEnv",
    "Tuning",
    "VecEnv",
    "VecEnvError",
    "WorkerError",
    "autotune",
    "check_port",
    "compat",
    "get_include",
    "make",
]
