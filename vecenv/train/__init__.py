"""Recurrent PPO on top of the engine. The only part of vecenv that imports torch."""

from vecenv.train.agent import Agent, load_agent
from vecenv.train.evaluation import Evaluation, evaluate
from vecenv.train.run.start import Result, train

__all__ = ["Agent", "Evaluation", "Result", "evaluate", "load_agent", "train"]
