"""Recurrent PPO on top of the engine. The only part of vecenv that imports torch."""

import importlib as _importlib
from typing import TYPE_CHECKING

from vecenv.train.run.start import Result, train

if TYPE_CHECKING:
    from vecenv.train.agent import Agent, load_agent
    from vecenv.train.evaluation import Evaluation, evaluate

__all__ = ["Agent", "Evaluation", "Result", "evaluate", "load_agent", "train"]

# These import torch, which `train` does only once its workers are starting.
_LAZY = {
    "Agent": "agent",
    "load_agent": "agent",
    "Evaluation": "evaluation",
    "evaluate": "evaluation",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
