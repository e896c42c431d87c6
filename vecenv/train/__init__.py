"""Recurrent PPO on top of the engine. The only part of vecenv that imports torch."""

from typing import TYPE_CHECKING

from vecenv.lazy import exports as _exports
from vecenv.train.experiments.train import train
from vecenv.train.run.start import Result

if TYPE_CHECKING:
    from vecenv.train.evaluation.evaluate import Evaluation, SeatResult, evaluate
    from vecenv.train.inference.agent import Agent, load_agent
    from vecenv.train.inference.batch_policy import Decisions
    from vecenv.train.inference.export import export
    from vecenv.train.learn.extra_loss import Minibatch, Outputs
    from vecenv.train.run.callbacks import Run

__all__ = [
    "Agent",
    "Decisions",
    "Evaluation",
    "Minibatch",
    "Outputs",
    "Result",
    "Run",
    "SeatResult",
    "evaluate",
    "export",
    "load_agent",
    "train",
]

# These import torch, which `train` does only once its workers are starting.
_LAZY = {
    "Agent": "inference.agent",
    "load_agent": "inference.agent",
    "Decisions": "inference.batch_policy",
    "Evaluation": "evaluation.evaluate",
    "SeatResult": "evaluation.evaluate",
    "evaluate": "evaluation.evaluate",
    "export": "inference.export",
    "Minibatch": "learn.extra_loss",
    "Outputs": "learn.extra_loss",
    "Run": "run.callbacks",
}
__getattr__, __dir__ = _exports(globals(), _LAZY)
