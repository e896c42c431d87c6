"""Drop-ins for other libraries' vector classes. Each is loaded on first use, with its library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vecenv.compat.gymnasium import GymnasiumVectorEnv
    from vecenv.compat.sb3 import SB3VecEnv

__all__ = ["GymnasiumVectorEnv", "SB3VecEnv"]

_MODULES = {"GymnasiumVectorEnv": "gymnasium", "SB3VecEnv": "sb3"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
