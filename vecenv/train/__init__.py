"""Recurrent PPO on top of the engine. The only part of vecenv that imports torch."""

from typing import TYPE_CHECKING

from vecenv.lazy import exports as _exports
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
__getattr__, __dir__ = _exports(globals(), _LAZY)
