"""Evaluates every so many steps, in envs of its own, and keeps the best agent."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vecenv.config.launch import make_envs
from vecenv.config.settings import Config
from vecenv.engine.vec_env import engine_of
from vecenv.train import checkpoint
from vecenv.train.agent import Agent
from vecenv.train.evaluation import default_opponent, eval_config, measure
from vecenv.train.infos import as_metrics
from vecenv.train.playing import matches
from vecenv.train.ppo import Metrics
from vecenv.train.ranks.base import Ranks
from vecenv.train.run.live import Run
from vecenv.train.run.saver import BEST_NAME, Saver


class Evaluator:
    """Every evaluation has the same seeds, so that their returns compare. Rank 0 plays them."""

    def __init__(self, config: Config, env: Any, saver: Saver, ranks: Ranks) -> None:
        assert config.eval_every
        self.every, self.total, self.saver = config.eval_every, config.total_timesteps, saver
        self.last_step, self.ranks = saver.step, ranks
        if ranks.rank:
            return
        self.best = -math.inf
        # From the file itself, which after a kill may be newer than the run's checkpoint.
        if (file := saver.path.with_name(BEST_NAME)).exists():
            self.best = checkpoint.load(file).training.get("eval_return", -math.inf)
        own = {"native": config.native, "vec": config.vec}
        agent = Agent(config, {team: x.policy for team, x in saver.learners.items()})
        self.config = eval_config(agent, config.eval_episodes, env, own)
        with _global_generators_kept():
            self.envs = make_envs(self.config, env, copy=False)
        opponent = default_opponent(config)
        self.seats = matches(engine_of(self.envs).spec, opponent, None) if opponent else []

    def __call__(self, run: Run) -> None:
        due = run.step // self.every > self.last_step // self.every or run.step >= self.total
        self.last_step = run.step
        if due:
            run.metrics |= self.ranks.broadcast({} if self.ranks.rank else self._evaluate(run))

    def _evaluate(self, run: Run) -> Metrics:
        config = self.config
        with _global_generators_kept():
            result = measure(
                run.agent, self.envs, config.seed, config.eval_episodes, False, (), self.seats
            )
        if result.mean_return > self.best:
            self.saver.write_copy(BEST_NAME, eval_return=result.mean_return)
            self.best = result.mean_return
        return {
            "eval_return": result.mean_return,
            **{f"eval_return/{team}": mean for team, mean in result.teams.items()},
            **{f"eval_{k}": x for k, x in as_metrics(result.infos, config.log_infos).items()},
        }

    def close(self) -> None:
        if not self.ranks.rank:
            self.envs.close()


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    """Serial envs may draw from these, and so may those that the run trains on."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
